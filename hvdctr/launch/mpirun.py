"""mpirun's command line, and the files that go with it. Nothing here touches a machine.

mpirun and Open MPI's daemons run in the job's private folder, HVDCTR_JOB. The user's command and variables are not on
mpirun's line: they are in a script there, so that every word reaches the ranks as it is and no value shows in `ps`.
"""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hvdctr.cluster.ssh import QUICK_KEY_EXCHANGE
from hvdctr.core.shell import exports
from hvdctr.launch.layout import Placement
from hvdctr.launch.request import Job

ALIAS = "hvdctr-host"


@dataclass(frozen=True)
class Peer:
    """A worker that mpirun logs in to."""

    alias: str
    address: str
    port: int
    user: str
    host_keys: tuple[str, ...]
    daemon_command: str

    @property
    def ssh_arguments(self) -> list[str]:
        return ["-p", str(self.port), "-l", self.user, self.address, self.daemon_command]


def alias(index: int) -> str:
    """mpirun's name for a host. Real names may not resolve, may be equal, and cannot carry a port."""
    return f"{ALIAS}{index}" if index else "localhost"


def command(
    job: Job, placements: Sequence[Placement], subnet: str, rdma: bool, control_port: int | None = None
) -> list[str]:
    """The primary's placement is first."""
    hosts = ",".join(f"{alias(index)}:{each.slots}" for index, each in enumerate(placements) if each.slots)
    argv = ["mpirun", "--allow-run-as-root", "-np", str(sum(len(each.ranks) for each in placements)), "-H", hosts]
    argv += ["--bind-to", job.bind_to, "--map-by", job.map_by, "--wdir", "/"]
    for key, value in settings(job, len(placements), subnet, rdma, control_port).items():
        argv += ["--mca", key, value]
    return [*argv, *job.mpirun_options, "/bin/sh", "-c", '. "$HVDCTR_JOB/rank"']


def settings(job: Job, host_count: int, subnet: str, rdma: bool, control_port: int | None = None) -> dict[str, str]:
    """Ours and the user's, merged by key: mpirun refuses a repeated key, and an include list beside an exclude list."""
    ours = {"if_base_do_not_resolve": "1"}
    for layer in ("oob", "btl"):
        if f"{layer}_tcp_if_exclude" not in job.mca:
            ours[f"{layer}_tcp_if_include"] = subnet
    if job.port_range and control_port:
        low, high = job.port_range
        # Given a range, mpirun would listen on all of it, and leave no port for ranks or for other jobs.
        ours["oob_tcp_dynamic_ipv4_ports"] = str(control_port)
        ours |= {"btl_tcp_port_min_v4": str(low), "btl_tcp_port_range_v4": str(high - low + 1)}
    # With RDMA devices, Open MPI is left to choose UCX. Without, naming the transports spares a slow search.
    ours |= {"btl": "^openib"} if rdma else {"pml": "ob1", "btl": "self,vader,tcp"}
    fixed = {
        "plm_rsh_agent": "/bin/sh rsh",
        "plm_rsh_no_tree_spawn": "1",  # so that only the primary needs the private key
        "plm_rsh_num_concurrent": str(host_count + 1),  # a login lasts as long as its daemon
    }
    return ours | dict(job.mca) | fixed


def rank_script(words: Sequence[str], env: Mapping[str, str], workdir: str, interface: str) -> str:
    """What each rank runs. Its output goes to this host's agent: see hvdctr.node.job."""
    return f"""\
echo "$OMPI_COMM_WORLD_RANK" >"$HVDCTR_JOB/rank.$OMPI_COMM_WORLD_LOCAL_RANK"
exec >"$HVDCTR_JOB/stdout.$OMPI_COMM_WORLD_LOCAL_RANK" 2>"$HVDCTR_JOB/stderr.$OMPI_COMM_WORLD_LOCAL_RANK"
export TMPDIR="$HVDCTR_JOB_TMPDIR" PYTHONUNBUFFERED=1
# Two workers on one machine would otherwise use the same shared-memory files, and hang.
export OMPI_MCA_btl_vader_backing_directory="$HVDCTR_JOB_SHM"
[ -n "$NCCL_SOCKET_IFNAME" ] || export NCCL_SOCKET_IFNAME={shlex.quote("=" + interface)}
{exports(env)}\
cd {shlex.quote(workdir)} || exit
exec {shlex.join(words)}
"""


def login_files(peers: Sequence[Peer], private_key: str) -> dict[str, str]:
    """What lets mpirun start its daemon on each of the other workers."""
    cases = "".join(f"{peer.alias}) set -- {shlex.join(peer.ssh_arguments)};;\n" for peer in peers)
    options = (
        "BatchMode=yes ConnectTimeout=20 IdentitiesOnly=yes StrictHostKeyChecking=yes CheckHostIP=no "
        f"UserKnownHostsFile=known_hosts GlobalKnownHostsFile=/dev/null KexAlgorithms={QUICK_KEY_EXCHANGE}"
    )
    rsh = f"""\
cd "$HVDCTR_JOB" || exit
host=$1
shift
line=$*
case $host in
{cases}esac
printf '%s\\n' "$line" | ssh -T -F /dev/null -i key {" ".join(f"-o{each}" for each in options.split())} \\
    -oHostKeyAlias="$host" "$@"
"""
    known = "".join(f"{peer.alias} {key}\n" for peer in peers for key in peer.host_keys)
    return {"rsh": rsh, "known_hosts": known, "key": private_key}
