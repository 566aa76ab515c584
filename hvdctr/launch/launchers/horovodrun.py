"""Handing a job to the image's own horovodrun, as Gloo and elastic jobs need. Nothing here touches a machine.

horovodrun puts all of its variables on command lines, and gives the primary's to every host. So it gets only those that
it needs in order to run, and each rank takes its own container's. Its `ssh` is a script of ours.
"""

import shlex
from collections.abc import Mapping

from hvdctr.launch.launchers import mpirun, rsh
from hvdctr.launch.plan import Start, Topology
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.common.shell import exports

HOSTS_FILE = "hosts"
_NEEDED = (
    r"PATH|HOME|USER|LANG|LC_\w+|TMPDIR|LD_LIBRARY_PATH|LD_PRELOAD|PYTHON(PATH|HOME|USERBASE)|TF_USE_LEGACY_KERAS"
    r"|(OPAL|PMIX|PRTE)_(INSTALL_)?PREFIX|(OMPI|PMIX|PRTE)_MCA_\w+"
)
_GIVEN_TO_A_RANK = (
    "HOSTNAME RANK SIZE LOCAL_RANK LOCAL_SIZE CROSS_RANK CROSS_SIZE "
    "GLOO_RENDEZVOUS_ADDR GLOO_RENDEZVOUS_PORT CONTROLLER CPU_OPERATIONS"
)
# The line that horovodrun would run on a host, `cd FOLDER ; VARIABLES COMMAND`, is run here. Its command logs in.
_SSH = '#!/bin/sh\nfor line; do :; done\nexec /bin/sh -c "exec env ${line#*; }"\n'


def start(job: JobSpec, topology: Topology) -> Start:
    argv = ["horovodrun", "--disable-cache", "-np", str(topology.ranks), *["--verbose"] * job.verbose]
    files = {"bin/ssh": _SSH}
    settings, prologue = {}, ""
    if job.gloo:
        argv += [
            "--gloo",
            "--network-interface",
            topology.interface,
            *_gloo_hosts(job, topology),
            "/bin/sh",
            "gloo-rank",
        ]
        files |= {"gloo-rank": _gloo_rank(job), HOSTS_FILE: host_lines(dict(enumerate(topology.slots)))}
    else:
        parameters = mpirun.settings(job, topology)
        settings = {f"OMPI_MCA_{key}": value for key, value in parameters.items()}
        prologue = _mpi_prologue(settings)
        argv += ["--mpi", "-H", mpirun.host_list(topology.slots), f"--binding-args={shlex.join(mpirun.placing(job))}"]
        argv += ["--network-interface", topology.subnet] if len(topology.slots) > 1 else []
        options = list(job.mpirun_options)
        for key, value in parameters.items():
            if topology.open_mpi >= 5 and not key.startswith(("pml", "btl")):  # its runtime overlooks OMPI_MCA_
                options += ["--mca", key, value]
        argv += [f"--mpi-args={shlex.join(options)}"] if options else []
        argv += ["/bin/sh", "-c", '. "${HVDCTR_JOB:-$HVDCTR_PRIMARY_JOB}/rank"']
    files["horovodrun"] = f"""\
chmod +x bin/ssh
export PATH="$PWD/bin:$PATH" HVDCTR_PRIMARY_JOB="$PWD" PYTHONUNBUFFERED=1
export RES_OPTIONS=attempts:0  # it looks up our aliases, and must not wait for a name server
{exports(settings)}\
exec "$@"
"""
    return Start(("/bin/sh", "horovodrun", *argv), files, _NEEDED, prologue)


def host_lines(slots: Mapping[int, int]) -> str:
    """What horovodrun discovers, from each host's index and slots."""
    return "".join(f"{rsh.alias(index)}:{count}\n" for index, count in slots.items() if count)


def _gloo_hosts(job: JobSpec, topology: Topology) -> list[str]:
    elastic = job.elastic
    if not elastic:
        return ["-H", ",".join(host_lines(dict(enumerate(topology.slots))).split())]
    argv = ["--host-discovery-script", f"cat {HOSTS_FILE}", "--elastic-timeout", str(elastic.timeout)]
    for flag, value in (("min-np", elastic.least), ("max-np", elastic.most), ("reset-limit", elastic.reset_limit)):
        argv += [] if value is None else [f"--{flag}", str(value)]
    return argv + (["--blacklist-cooldown-range", *map(str, elastic.cooldown)] if elastic.cooldown else [])


def _gloo_rank(job: JobSpec) -> str:
    """Runs on the primary, once for each rank."""
    names = _GIVEN_TO_A_RANK.split() + ["ELASTIC"] * bool(job.elastic)
    variables = " ".join(f"HOROVOD_{name}=$HOROVOD_{name}" for name in names)
    return f"""exec /bin/sh rsh "$HOROVOD_HOSTNAME" "export {variables};" '. "$HVDCTR_JOB/rank"'\n"""


def _mpi_prologue(settings: Mapping[str, str]) -> str:
    """Undo what horovodrun's mpirun line forces on the ranks."""
    forced = "NCCL_SOCKET_IFNAME RES_OPTIONS OMPI_MCA_pml OMPI_MCA_btl OMPI_MCA_btl_tcp_if_include"
    return f'unset {forced}\n. "${{HVDCTR_JOB:-$HVDCTR_PRIMARY_JOB}}/environment"\n{exports(settings)}'
