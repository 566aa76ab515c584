"""The table of `launch`'s flags: ours, mpirun's and horovodrun's."""

from hvdctr.runtimes import RUNTIMES
from hvdctr.settings.flags import Flag, help_text, section
from hvdctr.settings.horovod_flags import KNOBS
from hvdctr.settings.values import DEFAULT_PORT

PLACE = section(
    "Where the job runs",
    Flag("np", "-np -n --np --num-proc", "N", "How many ranks. Default: one for each slot."),
    Flag("hosts", "-H --hosts -host --host", "HOSTS", "As in a:4,b:4. Default: the allocation's, or this machine."),
    Flag(
        "hostfile",
        "-hostfile --hostfile -machinefile --machinefile",
        "FILE",
        "As for Open MPI, MPICH, PBS or Grid Engine.",
    ),
    Flag("npernode", "-N -npernode --npernode", "N", "How many ranks on each host. Default: one for each slot."),
    Flag(
        "oversubscribe",
        "--oversubscribe -oversubscribe",
        "",
        "Share out the ranks for which the slots do not suffice.",
        negations="--nooversubscribe -nooversubscribe",
    ),
    Flag("port", "-p --port --ssh-port", "PORT", f"The workers' ssh port. Default: {DEFAULT_PORT}; with --image, any."),
    Flag("workdir", "--workdir -wdir --wdir", "FOLDER", "Where ranks run. Default: the current folder."),
    Flag("env", "-x --env", "NAME[=VALUE]", "Give the ranks a variable.", adds_up=True),
    Flag(
        "runtime",
        "--runtime",
        "NAME",
        f"auto, {', '.join(RUNTIMES)}. With host, ranks run in your active environment, with no image. "
        "With none, the job starts in this container.",
    ),
    Flag("cluster", "--cluster", "NAME", "Take the settings of `hvdctr clusters add NAME`, or of this YAML file."),
)
OWN_WORKERS = section(
    "Workers for this job alone",
    Flag("image", "--image", "IMAGE", "Start workers from this image, and remove them afterwards."),
    Flag("pip", "--pip", "SPEC", "Add a Python package to the image, as in einops==0.8.", adds_up=True),
    Flag("requirements", "--requirements", "FILE", "Add the packages of this requirements file.", adds_up=True),
    Flag("mount", "--mount", "SRC[:DST[:ro]]", "Mount a path of the host.", adds_up=True),
    Flag("writable", "--writable --rw", "", "Let the job change the image's files. The changes are thrown away."),
    Flag("gpus", "--gpus", "COUNT", "How many GPUs on each host. Default: all."),
    Flag("gpu-ids", "--gpu-ids", "IDS", "Which GPUs, as in 0,3."),
    Flag(
        "sync",
        "--sync",
        "",
        "Copy the current folder, less what git ignores, to hosts that do not share it.",
        negations="--no-sync",
    ),
    Flag("sync-source", "--sync-source --syncSource", "URL", "Put this git repository at code/ITS-NAME."),
    Flag("sync-branch", "--sync-branch --sync-commit", "REF", "Its branch, tag or commit. Default: its HEAD."),
    Flag("collect", "--collect", "PATH", "Bring back what the job writes at this path or pattern.", adds_up=True),
    Flag("collect-every", "--collect-every", "SECONDS", "How often, while it runs. Default: 30; 0: only at its end."),
    Flag(
        "cache-limit", "--cache-limit", "SIZE", "For images and copies on a host. Default: 100GB, or 1/4 of its disk."
    ),
)
NAMED = section(
    "Following the job later",
    Flag("name", "--name", "NAME", "Keep a record and a log, for list, get, logs, stop and rerun."),
    Flag("detach", "--detach", "", "Return once the job runs, and print its name."),
    Flag("tensorboard", "--tensorboard", "", "Serve TensorBoard on the first host, while the job runs."),
    Flag("logdir", "--logdir", "FOLDER", "Where TensorBoard looks. Default: logs."),
)
REACH = section(
    "Reaching the hosts",
    Flag("ssh-identity-file", "-i --ssh-identity-file", "FILE", "Log in to workers that are up with this key."),
    Flag("ssh-dir", "--ssh-dir", "FOLDER", "Use the keys in this folder, often a shared one."),
    Flag("ssh-config", "--ssh-config", "FILE", "Use this in place of ~/.ssh/config."),
    Flag("start-timeout", "--start-timeout", "SECONDS", "For a login, a worker or mpirun to start. Default: 30."),
    Flag("network-interfaces", "--network-interfaces --network-interface", "LIST", "Use only these names or subnets."),
    Flag("port-range", "--port-range", "LOW-HIGH", "Between the hosts, use only these ports."),
)
FAULTS = section(
    "Faults",
    Flag("skip-check", "--skip-check", "NAME", "Turn one of the quick checks off; `all` for all.", adds_up=True),
    Flag("audit", "--audit", "", "Watch the script's first steps for the faults that spoil convergence."),
    Flag("stall-timeout", "--stall-timeout", "SECONDS", "End a job that has stalled. Default: only name the rank."),
    Flag(
        "progress-timeout", "--progress-timeout", "SECONDS", "End a job whose ranks are all still. Default: only warn."
    ),
    Flag("stdin", "--stdin", "", "Connect input to rank 0, for pdb or a pipe. If detached, use `hvdctr attach`."),
    Flag("host-timeout", "--host-timeout", "SECONDS", "After how long a silent host is lost. Default: 20."),
    Flag("lease", "--lease", "SECONDS", "How long a job outlives a cut from this machine. Default: 600."),
)
RESTARTS = section(
    "Stopping and restarting",
    Flag("grace", "--grace", "SECONDS", "How long a rank has to save and end, after its SIGTERM. Default: 10."),
    Flag(
        "max-restarts",
        "--max-restarts -max-restarts",
        "N",
        "After a failure, start all ranks again, up to this many times.",
    ),
    Flag("spare", "--spare", "HOSTS", "At a restart, these take the place of lost or faulty hosts.", adds_up=True),
)
MPIRUN = section(
    "mpirun's",
    Flag("mca", "-mca --mca", "KEY VALUE", "Set an Open MPI parameter. Yours win over ours.", adds_up=True),
    Flag("bind-to", "-bind-to --bind-to", "WHAT", "Default: none."),
    Flag("map-by", "-map-by --map-by", "WHAT", "Default: slot."),
    Flag("cpus-per-proc", "--cpus-per-proc", "N", "Bind each rank to this many cores."),
    Flag("rank-by", "-rank-by --rank-by", "WHAT", "Default: as they are mapped."),
    Flag("mpi-args", "--mpi-args --binding-args", "WORDS", "Options for mpirun itself, as one word.", adds_up=True),
)
LAUNCHER = section(
    "The launcher",
    Flag(
        "launcher",
        "--launcher",
        "NAME",
        "mpirun, horovodrun, torch, torchrun, jax or tensorflow. Default: auto.",
    ),
    Flag("gloo", "--gloo", "", "Use Gloo in place of MPI, through horovodrun.", negations="--mpi"),
    Flag("jsrun", "--jsrun", "", "As --mpi: jsrun cannot start ranks in a worker."),
)
ELASTIC = section(
    "Elastic jobs, which use Gloo",
    Flag("min-np", "--min-np --min-num-proc", "N", "Go on for as long as this many ranks are left."),
    Flag("max-np", "--max-np --max-num-proc", "N", "Use no more ranks than this."),
    Flag("host-discovery-script", "--host-discovery-script", "FILE", "Prints the hosts. It is run here each second."),
    Flag("slots-per-host", "--slots-per-host", "N", "For hosts that are printed without slots. Default: their GPUs."),
    Flag("elastic-timeout", "--elastic-timeout", "SECONDS", "How long to wait for enough slots. Default: 600."),
    Flag("reset-limit", "--reset-limit", "N", "Fail after this many changes of hosts."),
    Flag("blacklist-cooldown-range", "--blacklist-cooldown-range", "MIN MAX", "Try a failed host again, in seconds."),
)
OUTPUT = section(
    "Output",
    Flag(
        "output-filename", "--output-filename -output-filename", "FOLDER", "Also write FOLDER/rank.N/stdout and stderr."
    ),
    Flag(
        "prefix-output-with-timestamp",
        "-prefix-timestamp --prefix-output-with-timestamp --timestamp-output -timestamp-output",
        "",
        "Put the time on each line.",
    ),
    Flag("verbose", "--verbose", "", "Show the chosen network and mpirun's command line."),
)
HOROVODRUN = [
    *(knob.flag for knob in KNOBS),
    *section(
        "horovodrun's other options",
        Flag("tcp", "--tcp", "", "Use no RDMA: sets NCCL_IB_DISABLE, and keeps Open MPI to TCP."),
        Flag("config-file", "--config-file", "FILE", "Read the tuning settings from horovodrun's YAML file."),
        Flag("check-build", "-cb --check-build", "", "Run `horovodrun --check-build` on the first host."),
    ),
]
COMMAND_LINE_ONLY = section(
    "Other",
    Flag(
        "always",
        "--disable-cache --allow-run-as-root -allow-run-as-root --tag-output -tag-output",
        "",
        "Accepted: it is always so.",
    ),
    Flag(
        "job-file",
        "--job-file",
        "FILE",
        "Read settings and the command from a YAML file. With no command: hvdctr.yaml.",
    ),
    Flag("dry-run", "--dry-run", "", "Print the plan, and touch no host."),
    Flag("json", "--json", "", "With --dry-run: print the plan as JSON."),
    Flag("version", "-v --version", "", "Print hvdctr's version. Before a command, -v is --verbose."),
    Flag("help", "-h --help", "", "Show this message and exit."),
)
SETTINGS = [
    *PLACE,
    *OWN_WORKERS,
    *NAMED,
    *REACH,
    *FAULTS,
    *RESTARTS,
    *MPIRUN,
    *LAUNCHER,
    *ELASTIC,
    *OUTPUT,
    *HOROVODRUN,
]
FLAGS = [*SETTINGS, *COMMAND_LINE_ONLY]
# These mean nothing where a scheduler chooses the hosts.
OF_NAMED_HOSTS = (
    *("hosts", "hostfile", "host-discovery-script", "spare"),
    *("port", "ssh-identity-file", "ssh-dir", "ssh-config"),
)

_COMMON = ("hosts", "cluster", "np", "image", "sync", "collect", "pip", "mount", "env", "name", "detach", "dry-run")
_EXAMPLES = """\
Examples:
  Four ranks on each of two hosts, in workers that are started for this job:
    hvdctr launch --image ngc-tf2 -H a:4,b:4 python train.py
  On hosts that do not share this folder: copy it there, and bring the checkpoints back:
    hvdctr launch --image ngc-tf2 -H a,b --sync --collect checkpoints python train.py
  In the background, to be followed with `hvdctr logs -f mine`:
    hvdctr launch --image ngc-tf2 -H a,b --name mine --detach python train.py
  A horovodrun or mpirun line with its first word changed, on the workers of `hvdctr start-worker`:
    hvdctr launch -np 8 -H a:4,b:4 -x NCCL_DEBUG=INFO python train.py"""


def launch_help() -> str:
    """Examples, then the options that most jobs need, then the rest."""
    common = section("Options that most jobs need", *(flag for key in _COMMON for flag in FLAGS if flag.key == key))
    return f"{_EXAMPLES}\n{help_text([*common, *(flag for flag in FLAGS if flag.key not in _COMMON)])}"
