"""Logging in to a worker, with our key and with its host key known in advance."""

import tempfile
import urllib.parse
from dataclasses import dataclass, replace
from pathlib import Path

from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import Host
from hvdctr.cluster.keys import Keys
from hvdctr.cluster.transport import ssh
from hvdctr.cluster.transport.connection import Connection, Unreachable
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import folders
from hvdctr.remote.common.facts import user_name
from hvdctr.remote.common.files import write_file, write_private

_ALIAS = "hvdctr-worker"


class NoWorker(HvdctrError):
    """Nothing answers at a worker's port."""


@dataclass(frozen=True)
class WorkerAddress:
    host: Host
    port: int


@dataclass(frozen=True)
class Login:
    connection: Connection
    host_keys: tuple[str, ...]  # the ones that were trusted, each as "TYPE BASE64"
    patience: float = 0  # as in Fleet.patience_on


def log_in(fleet: Fleet, worker: WorkerAddress, keys: Keys) -> Login:
    """Log in to a worker. With keys that the user chose, an unknown host key is pinned on first use."""
    pin = folders.state() / "pins" / urllib.parse.quote(f"{worker.host.name.lower()}:{worker.port}", safe=":")
    pinned = pin.read_text().splitlines() if keys.chosen and pin.exists() else None
    trusted = ([keys.host.bare_public] if keys.host else []) + (pinned or [])
    may_pin = keys.chosen and (pinned is None or not trusted)
    try:
        try:
            login = _attempt(fleet, worker, keys, trusted)
        except Unreachable as failure:
            if not may_pin or ssh.failure_kind(failure.detail) != "host key":
                raise
            login = _attempt(fleet, worker, keys, [])
        if may_pin:
            # An empty pin says that a worker of ours was here, so that a stranger is not taken for a first use.
            new = [key for key in login.host_keys if key not in trusted]
            write_file(pin, "".join(f"{key}\n" for key in new).encode())
            if new:
                report.note(f"{worker.host.label}: pinned the host key of the sshd on port {worker.port}")
        return login
    except Unreachable as failure:
        raise _explain(worker, failure.detail, None if pinned is None else pin) from None


def _attempt(fleet: Fleet, worker: WorkerAddress, keys: Keys, trusted: list[str]) -> Login:
    """Try one login; with no trusted host key, accept any. Our key is copied, as ssh insists on mode 600."""
    assert keys.identity
    assert trusted or keys.chosen
    host = replace(worker.host, user=user_name()) if worker.host.is_local else worker.host
    with tempfile.TemporaryDirectory(prefix="hvdctr-login-") as name:
        folder = Path(name)
        write_private(folder, {"key": keys.identity.private, "known": "".join(f"{_ALIAS} {k}\n" for k in trusted)})
        options = {
            "Port": str(worker.port),
            "IdentityFile": ssh.path_option(folder / "key"),
            "IdentitiesOnly": "yes",
            "IdentityAgent": "none",
            "PreferredAuthentications": "publickey",
            "PubkeyAuthentication": "yes",
            "HostKeyAlias": _ALIAS,
            "UserKnownHostsFile": ssh.path_option(folder / "known"),
            "GlobalKnownHostsFile": "/dev/null",
            "StrictHostKeyChecking": "yes" if trusted else "no",
            "CheckHostIP": "no",
            "UpdateHostKeys": "no",
            "HashKnownHosts": "no",
            "ForwardAgent": "no",
            "ControlPath": "none",  # a shared connection would lead to the host's own sshd
            "KexAlgorithms": ssh.QUICK_KEY_EXCHANGE,
        }
        connection = fleet.open(worker.host.label, ssh.Ssh().command(host, fleet.options, options))
        known = [" ".join(line.split()[1:3]) for line in (folder / "known").read_text().splitlines()]
    return Login(connection, tuple(known))


def _explain(worker: WorkerAddress, said: str, pin: Path | None) -> HvdctrError:
    host, port = worker.host, worker.port
    where = "" if host.is_local else f" -H {host.label}"
    start, stop = (f"`hvdctr {verb}-worker{where} --port {port}`" for verb in ("start", "stop"))
    kind = ssh.failure_kind(said)
    if kind == "host key" and pin:
        fix = f"if you restarted it with a new key, remove {pin}"
        return HvdctrError(f"the host key of the sshd on port {port} has changed since its first use", fix, host.label)
    known = {
        "python": ("the worker's image has no Python 3.6 or later", "use an image with python3 on its PATH"),
        "refused": (f"no worker listens on port {port}", f"name an --image, start one with {start}, or correct -p"),
        "host key": (
            f"the sshd on port {port} is not a worker with your keys: it is the host's own, or has other keys",
            f"check the port, or run {stop} and start it again from here; for a stock sshd, pass -i or --ssh-dir",
        ),
        "denied": (
            f"the sshd on port {port} does not accept your key, or your user name",
            "use the --ssh-dir that the worker was started with; if it runs as another user, write USER@HOST",
        ),
        "not ssh": (f"what listens on port {port} is not an sshd", "give the worker's port with -p"),
        "silent": (f"port {port} cannot be reached", "see that the host is up, and that no firewall closes the port"),
    }
    if kind == "name":
        unknown = ssh.Ssh().explain(host, said)
        return NoWorker(unknown.fact, unknown.fix, host.label, said)
    if kind in known:
        return (NoWorker if kind in ("refused", "silent") else HvdctrError)(*known[kind], host.label)
    return HvdctrError(f"the login to the worker on port {port} failed", f"try {stop}, then {start}", host.label, said)
