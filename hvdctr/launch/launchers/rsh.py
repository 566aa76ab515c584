"""How the primary starts a process in another worker: `sh rsh ALIAS LINE`, in the job's private folder."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from hvdctr.cluster.transport.ssh import QUICK_KEY_EXCHANGE

ALIAS = "hvdctr-host"
_OPTIONS = (
    "BatchMode=yes ConnectTimeout=20 IdentitiesOnly=yes StrictHostKeyChecking=yes CheckHostIP=no "
    f"UserKnownHostsFile=known_hosts GlobalKnownHostsFile=/dev/null KexAlgorithms={QUICK_KEY_EXCHANGE}"
)


@dataclass(frozen=True)
class Peer:
    """A worker, as the primary knows it."""

    index: int  # 0 is the primary itself
    address: str
    port: int
    user: str
    host_keys: tuple[str, ...]
    command: str  # runs the line that it reads, under the job's reaper


def alias(index: int) -> str:
    """The name by which the launcher knows a host. Real names may not resolve, and cannot carry a port."""
    return f"{ALIAS}{index}"


def files(peers: Sequence[Peer], ssh: str | None, give_up_after: int | None = None) -> dict[str, str]:
    """The `rsh` script and its known_hosts. A login that is silent for `give_up_after` seconds fails."""
    options = _OPTIONS.split()
    if give_up_after:
        options += ["ServerAliveInterval=1", f"ServerAliveCountMax={give_up_after}"]
    client = [ssh or "ssh", "-T", "-F", "/dev/null", "-i", "key", *(f"-o{each}" for each in options)]
    cases = "".join(f"{alias(peer.index)}) set -- {_words(peer)} ;;\n" for peer in peers)
    # It ends in exec, since mpirun and horovodrun signal only the process that they started.
    script = f"""\
host=$1
shift
line=$*
case $host in
{cases}esac
[ "$1" != -p ] || set -- {shlex.join(client)} -oHostKeyAlias="$host" "$@"
exec "$@" <<END
$line
END
"""
    known = "".join(f"{alias(peer.index)} {key}\n" for peer in peers for key in peer.host_keys)
    return {"known_hosts": known, "rsh": script}


def _words(peer: Peer) -> str:
    login = ["-p", str(peer.port), "-l", peer.user, peer.address]
    return shlex.join([*(login if peer.index else ["/bin/sh", "-c"]), peer.command])
