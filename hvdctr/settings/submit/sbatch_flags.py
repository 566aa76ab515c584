"""What becomes of each of sbatch's options on a `submit slurm` line."""

import re

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.settings.flags import Flag

PREFIX = "sbatch --"  # of the key of each option that is passed on
_LETTERS = (
    "A:account a:array B:extra-node-info b:begin C:constraint c:cpus-per-task D:chdir d:dependency e:error F:nodefile "
    "G:gpus H:hold i:input J:job-name k:no-kill L:licenses M:clusters m:distribution N:nodes n:ntasks O:overcommit "
    "o:output p:partition Q:quiet q:qos S:core-spec s:oversubscribe t:time V:version v:verbose W:wait w:nodelist"
)
_LONG_NAMES = dict(each.split(":") for each in _LETTERS.split())
_SWITCHES = (  # some may have a value, after =
    "consolidate-segments contiguous exclusive external get-user-env hold ignore-pbs nice no-kill no-requeue "
    "oom-kill-step overcommit oversubscribe propagate reboot requeue resv-ports spread-job spread-segments stepmgr "
    "use-min-nodes"
)
_WITH_VALUE = (
    "account acctg-freq batch bb bbf begin cluster-constraint comment constraint context core-spec cores-per-socket "
    "cpu-freq cpus-per-gpu cpus-per-task deadline delay-boot dependency distribution exclude export export-file extra "
    "extra-node-info gid gpu-bind gpu-freq gpus gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint "
    "input kill-on-invalid-dep licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update "
    "mincpus network nodefile nodelist nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket "
    "ntasks-per-tres open-mode output partition power prefer priority profile qos reservation resources segment "
    "signal sockets-per-node switches tasks-per-node thread-spec threads-per-core time time-min tmp tres-bind "
    "tres-per-task uid wait-all-nodes wckey"
)
_REWRITTEN = {
    "job-name": Flag.standing_for(1, lambda name: [f"--name={name}"]),
    "wrap": Flag("wrap", "--wrap", "LINE", ""),
    "verbose": Flag.standing_for(0, lambda: ["--verbose"]),
    "usage": Flag.standing_for(0, lambda: ["--help"]),
    **dict.fromkeys(("parsable", "quiet"), Flag.standing_for(0, list)),  # stdout gets just the job's name anyway
}
_REFUSED = {
    "array": "submit one job for each index, in a shell loop",
    "autocomplete": "see `hvdctr --install-completion`",
    "chdir": "cd to that folder first, or use --workdir",
    "clusters": "submit on a login node of that cluster",
    **dict.fromkeys(("container", "container-id", "container-image"), "name the image with --image"),
    "error": "both streams go to the job's log; --output-filename FOLDER also keeps them apart",
    "test-only": "pipe the script of --dry-run to `sbatch --test-only`",
    "version": "run `sbatch --version`, or `hvdctr --version`",
    "wait": "follow the job to its end with `hvdctr logs -f NAME`",
}
_NAMES = (*_SWITCHES.split(), *_WITH_VALUE.split(), *_REWRITTEN, *_REFUSED)


def flag(spelling: str) -> Flag | None:
    """The flag for one of sbatch's spellings, which ends in = if its value is attached. A refused one raises."""
    typed = spelling.rstrip("=")
    if typed.startswith("--"):  # as for sbatch, the start of a name will do if only one has it
        starting = [each for each in _NAMES if each.startswith(typed[2:])]
        name = starting[0] if len(starting) == 1 else typed[2:]
    else:
        name = _LONG_NAMES.get(typed[1:], "")
    if name in _REFUSED:
        raise UsageError(f"sbatch's --{name} cannot be passed on", _REFUSED[name])
    if name not in _NAMES:
        return None
    is_switch = name in _SWITCHES.split() and not spelling.endswith("=")
    return _REWRITTEN.get(name) or Flag(PREFIX + name, f"--{name}", "" if is_switch else "VALUE", "")


def unknown_flag(spelling: str) -> Flag | None:
    """A long option that a site's plugin or a newer Slurm may have."""
    if not re.fullmatch(r"--[a-z][a-z0-9-]+=?", spelling):
        return None
    name = spelling.strip("-=")
    if not spelling.endswith("="):
        fact = f"{spelling} is not known to hvdctr, so it goes to sbatch with the next word as its value"
        report.warn(fact, f"to be sure, write {spelling}=VALUE; or {spelling}=true if it takes none")
    return Flag(PREFIX + name, f"--{name}", "VALUE", "")
