"""A real Slurm on the test cluster: the controller on `login`, and the nodes `a` and `b` with two fake GPUs each."""

import contextlib
import os

from tests.harness import needs
from tests.harness.cluster import eventually

SETTINGS = """\
ClusterName=test
SlurmctldHost=login({login})
SlurmUser=root
AuthInfo=/run/slurm/munge
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmdParameters=config_overrides
SlurmctldParameters=nohold_on_prolog_fail,preempt_send_user_signal
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
ReturnToService=2
EnforcePartLimits=ALL
NodeName=a NodeAddr={a} CPUs=4 Gres=gpu:2
NodeName=b NodeAddr={b} CPUs=4 Gres=gpu:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=a,b Default=YES GraceTime=30
PartitionName=urgent Nodes=a,b PriorityTier=2
PartitionName=secret Nodes=a,b Hidden=YES
"""
PREPARE = """
mkdir -p /run/slurm/state /run/slurm/spool /etc/slurm && cd /run/slurm && cat >/etc/slurm/slurm.conf &&
echo 'Name=gpu File=/run/slurm/gpu[0-1]' >/etc/slurm/gres.conf && rm -f gpu? && mknod gpu0 c 1 3 && mknod gpu1 c 1 5 &&
printf %s "$0" >key && chmod 600 key
"""
MUNGED = "munged -Ff --key-file=key --socket=/run/slurm/munge --pid-file=munge.pid --seed-file=seed"


@contextlib.contextmanager
def running(cluster):
    for name in ("munged", "slurmctld", "slurmd", "sbatch"):
        needs.program(name)
    key = os.urandom(32).hex()
    with contextlib.ExitStack() as daemons:
        for name, daemon in (("login", "slurmctld -Dc"), ("a", "slurmd -Dc"), ("b", "slurmd -Dc")):
            host = cluster[name]
            host.run("sh", "-c", PREPARE, key, root=True, input=SETTINGS.format(**cluster.addresses))
            daemons.enter_context(host.daemon(MUNGED, "/run/slurm"))
            eventually(host.path("/run/slurm/munge").exists)
            daemons.enter_context(host.daemon(daemon, "/run/slurm"))
        eventually(lambda: cluster["login"].run("sinfo", "-Nho%T", "-pmain", status=None).stdout == "idle\nidle\n")
        yield
