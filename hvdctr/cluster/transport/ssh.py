"""The user's own OpenSSH client: its command line, and what its failures mean."""

import functools
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from hvdctr.cluster.hosts import Host
from hvdctr.cluster.transport import connection
from hvdctr.cluster.transport.base import ConnectOptions, Transport
from hvdctr.core.errors import HvdctrError

# OpenSSH 9's default, sntrup761, costs each login a tenth of a second of processor time.
QUICK_KEY_EXCHANGE = "curve25519-sha256@libssh.org,ecdh-sha2-nistp256"
_CONNECT_SECONDS = 8
_OURS = {
    "BatchMode": "yes",
    "ClearAllForwardings": "yes",
    "ForwardX11": "no",
    "PermitLocalCommand": "no",
    "ServerAliveInterval": "0",  # the agents' beats do that, with the patience that each moment needs
}


class Ssh(Transport):
    def reaches(self, host: Host, options: ConnectOptions) -> bool:
        return True

    def command(self, host: Host, options: ConnectOptions, more: Mapping[str, str] | None = None) -> list[str]:
        """`more` has further settings of ssh_config."""
        program, config = shutil.which("ssh"), options.ssh_config
        if not program:
            raise HvdctrError("there is no ssh command on this machine", "install it: apt install openssh-client")
        if config and not config.exists():
            raise HvdctrError(f"there is no ssh configuration at {config}", "check the path after --ssh-config")
        patience = max(1, round(min(options.timeout, max(_CONNECT_SECONDS, options.timeout / 4))))
        settings = {
            **({"Port": str(host.port)} if host.port else {}),
            **({"ControlPath": "none"} if options.own_logins else {}),
            **(more or {}),
            **_OURS,
            "ConnectTimeout": str(patience),
        }
        if _version(program) >= (7, 6):  # the first with this option, which would clash with our command
            settings["RemoteCommand"] = "none"
        argv = [program, "-T", *(["-F", str(config)] if config else []), *(["-l", host.user] if host.user else [])]
        argv += [f"-o{key}={value}" for key, value in settings.items()]
        return [*argv, "--", host.name, connection.remote_command()]

    def explain(self, host: Host, said: str) -> HvdctrError:
        by_hand = f"`ssh {host.label} true` must work without asking anything"
        fact, fix = {
            "python": ("there is no Python 3.6 or later", "have python3 on the PATH of a login there"),
            "other shell": (
                "a login script there, such as ~/.bashrc, starts another shell or exits, so that no command is run",
                "have it do that only at a terminal: put `case $- in *i*) ;; *) return ;; esac` before that line",
            ),
            "name": ("ssh does not know this name", "check its spelling, or add the host to ~/.ssh/config"),
            "host key": ("ssh does not trust its host key", f"run `ssh {host.label}` once, and check the key"),
            "denied": ("ssh was not let in", f"{by_hand}: use ssh-copy-id, or ssh-add for a key with a passphrase"),
            "refused": ("it refuses ssh connections", "check the name, and the host's Port in ~/.ssh/config"),
            "silent": ("ssh cannot reach it", "see that it is up, and whether it needs a ProxyJump in ~/.ssh/config"),
        }.get(failure_kind(said) or "", ("the ssh login failed", by_hand))
        return HvdctrError(
            fact, fix, host.label, "" if connection.NO_PYTHON in said or connection.OTHER_SHELL in said else said
        )


@functools.cache
def _version(program: str) -> tuple[int, ...]:
    found = re.search(r"OpenSSH_(\d+)\.(\d+)", subprocess.run([program, "-V"], capture_output=True, text=True).stderr)
    return tuple(map(int, found.groups())) if found else ()


def path_option(path: Path) -> str:
    """A path as the value of an option, which ssh splits at spaces and in which it expands %."""
    return '"' + str(path).replace("%", "%%") + '"'


def failure_kind(said: str) -> str | None:
    for kind, pattern in (
        ("python", connection.NO_PYTHON),
        ("other shell", connection.OTHER_SHELL + r"|open terminal failed|\A\Z"),
        ("name", "Could not resolve hostname"),
        ("host key", "Host key verification failed"),
        ("denied", r"Permission denied \(|Too many authentication failures"),
        ("refused", "Connection refused"),
        ("not ssh", "banner exchange|kex_exchange_identification|ssh_exchange_identification"),
        ("silent", "timed out|No route to host|Network is unreachable"),
    ):
        if re.search(pattern, said):
            return kind
    return None
