"""What each rank runs: a script in the job's private folder, HVDCTR_JOB, on its own host.

The user's command and variables are here and not on mpirun's line, so that every word reaches the ranks as it is, and
no value shows in `ps`. Output and the exit status go to this host's agent: see hvdctr.remote.job.ranks.
"""

import posixpath
import shlex
from collections.abc import Mapping

from hvdctr.launch import bundle
from hvdctr.launch.launchers import mpirun
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.common.shell import exports
from hvdctr.workloads import notes

_WORKLOADS = f"""\
export PYTHONPATH="$HVDCTR_JOB/{bundle.FILE}${{PYTHONPATH:+:$PYTHONPATH}}" {notes.VARIABLE}="$HVDCTR_JOB/notes"
"""


def script(job: JobSpec, workdir: str, interface: str, defaults: Mapping[str, str], prologue: str = "") -> str:
    family = "HOROVOD" if job.gloo else "OMPI_COMM_WORLD"
    # horovodrun names one interface for all hosts. Each is told its own.
    own = {"HOROVOD_GLOO_IFACE": interface} if job.gloo else {}
    own["HVDCTR_LOGDIR"] = posixpath.join(workdir, job.logdir)
    own |= mpirun.ranks_variables(job)
    return f"""\
{prologue}\
printf '%-31s\\n' "${family}_RANK $$" 1<>"$HVDCTR_JOB/rank.${family}_LOCAL_RANK"
exec 2>/dev/null
hvdctr_ending=own
trap hvdctr_ending=told TERM INT HUP
trap : USR1 USR2
(
exec >"$HVDCTR_JOB/stdout.${family}_LOCAL_RANK" 2>"$HVDCTR_JOB/stderr.${family}_LOCAL_RANK"
export TMPDIR="$HVDCTR_JOB_TMPDIR" PYTHONUNBUFFERED=1
# Two workers on one machine would otherwise use the same shared-memory files, and hang.
export OMPI_MCA_btl_vader_backing_directory="$HVDCTR_JOB_SHM"
[ -n "$NCCL_SOCKET_IFNAME" ] || export NCCL_SOCKET_IFNAME={shlex.quote("=" + interface)}
{exports({**defaults, **own, **job.env, **job.stall_variables})}\
{_WORKLOADS * job.needs_workloads}\
cd {shlex.quote(workdir)} || exit
exec {shlex.join(job.command)}
)
status=$?
echo "${family}_RANK $status $hvdctr_ending" 1<>"$HVDCTR_JOB/exits"
exit "$status"
"""
