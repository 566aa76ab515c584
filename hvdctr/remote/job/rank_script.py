"""What each rank runs: a script in the job's private folder, HVDCTR_JOB, on its own host.

The user's command and variables are here and not on the launcher's line, so that every word reaches the ranks as it
is, and no value shows in `ps`. Output and the exit status go to the files that ranks.py reads.

Launchers kill all ranks within a second or two of one's failure. So a rank that has failed, or ends while we stop the
job, is not given back to its launcher for as long as the FIFO `hold` is there. Meanwhile the others have their grace.
"""

import shlex
import tempfile
from pathlib import Path
from typing import Dict, Mapping, NamedTuple, Sequence

from ..common.shell import exports

FILE, WORKLOADS, STDIN, HOLD, STOPPING = "rank", "workloads.zip", "stdin", "hold", "stopping"
COMMAND = ("/bin/sh", "-c", f'. "$HVDCTR_JOB/{FILE}"')
_WITH_WORKLOADS = f"""\
export PYTHONPATH="$HVDCTR_JOB/{WORKLOADS}${{PYTHONPATH:+:$PYTHONPATH}}" HVDCTR_NOTES="$HVDCTR_JOB/notes"
"""


class RankSetup(NamedTuple):
    """What a launcher says of one host's ranks."""

    rank: str = "OMPI_COMM_WORLD_RANK"  # the variables in which it gives each its number
    local_rank: str = "OMPI_COMM_WORLD_LOCAL_RANK"
    variables: Mapping[str, str] = {}
    prologue: str = ""  # shell lines that run first
    fallbacks: Mapping[str, str] = {}  # variables that give way to the container's own
    epilogue: str = ""  # shell lines that run once all variables are set
    needs_workloads: bool = False  # for their hooks
    reserved: Sequence[str] = ()  # variables that the launcher has set, and that nothing may override
    program: str = ""  # a shell word to run in place of the command's first


def folder_variables(folder: Path, shared_memory: Path) -> Dict[str, str]:
    """What the launcher and its daemons must pass on to the script."""
    return {
        "HVDCTR_JOB": str(folder),
        "HVDCTR_JOB_SHM": str(shared_memory),
        "HVDCTR_JOB_TMPDIR": tempfile.gettempdir(),
        "TMPDIR": str(folder),  # so that Open MPI's session files go when the job does
    }


def unless_set(fallbacks: Mapping[str, str]) -> str:
    return "".join(f'[ -n "${name}" ] || {exports({name: value})}' for name, value in fallbacks.items())


def script(
    command: Sequence[str],
    workdir: str,
    setup: RankSetup,
    variables: Mapping[str, str],
    fallbacks: Mapping[str, str],
    with_workloads: bool,
    python_path: Sequence[str] = (),
    stdin: bool = False,
) -> str:
    """The script's text. `variables` override the container's own, and `fallbacks` do not."""
    in_front = f'export PYTHONPATH={shlex.quote(":".join(python_path))}"${{PYTHONPATH:+:$PYTHONPATH}}"\n'
    variables = {name: value for name, value in variables.items() if name not in setup.reserved}
    words = [setup.program or shlex.quote(command[0]), *map(shlex.quote, command[1:])]
    # The other ranks pass a breakpoint by, since one without input would end the job.
    reading = f'if [ "${setup.rank}" = 0 ]; then exec <"$HVDCTR_JOB/{STDIN}"; else export PYTHONBREAKPOINT=0; fi\n'
    return f"""\
{setup.prologue}\
printf '%-31s\\n' "${setup.rank} $$" 1<>"$HVDCTR_JOB/rank.${setup.local_rank}"
exec 2>/dev/null
hvdctr_ending=own
trap hvdctr_ending=told TERM INT HUP
trap : USR1 USR2
(
exec >"$HVDCTR_JOB/stdout.${setup.local_rank}" 2>"$HVDCTR_JOB/stderr.${setup.local_rank}"
export TMPDIR="$HVDCTR_JOB_TMPDIR" PYTHONUNBUFFERED=1
# Two workers on one machine would otherwise use the same shared-memory files, and hang.
export OMPI_MCA_btl_vader_backing_directory="$HVDCTR_JOB_SHM"
{unless_set({**setup.fallbacks, **fallbacks})}\
{exports(variables)}\
{setup.epilogue}\
{in_front if python_path else ""}\
{_WITH_WORKLOADS if with_workloads or setup.needs_workloads else ""}\
{reading if stdin else ""}\
cd {shlex.quote(workdir)} || exit
exec {" ".join(words)}
)
status=$?
trap '' TERM INT HUP USR1 USR2
echo "${setup.rank} $status $hvdctr_ending" 1<>"$HVDCTR_JOB/exits"
if [ -e "$HVDCTR_JOB/{STOPPING}" ] || [ "$status" != 0 -a "$hvdctr_ending" = own ]; then
    read -r _ <"$HVDCTR_JOB/{HOLD}"
fi
exit "$status"
"""
