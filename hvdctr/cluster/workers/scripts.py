"""The scripts that run inside a worker: `enter` sets it up, `start` runs sshd, and `login` begins each login."""

import itertools
import posixpath
import shlex
from collections.abc import Mapping

from hvdctr.cluster.transport.connection import remote_command
from hvdctr.images.startup import Startup
from hvdctr.remote.common import nccl
from hvdctr.remote.common.shell import exports
from hvdctr.remote.host import openssh, relay, workers
from hvdctr.remote.host.keys import AUTHORIZED, HOST_KEY

NCCL_FILE = "nccl.conf"  # what the host's files say
NO_SSHD = "hvdctr-no-sshd"
_ENTRYPOINT_SECONDS = 20
# Under `enroot start --root` there is one user id, and sshd drops each login once it finds that it could not become
# another. So it gets a view of its own, in which its account and the user's are root too.
_PRETENDED_ROOT = """\
if [ "$(id -u)" = 0 ] && read -r _ real count </proc/self/uid_map && [ "$count" = 1 ]; then
    awk -F: -v OFS=: -v real="$real" '$1 == "sshd" || $3 == real { $3 = $4 = 0 } 1' /etc/passwd >"$shared/passwd"
    exec unshare --mount sh -c 'mount --bind "$0" /etc/passwd && exec "$@"' "$shared/passwd" "$@"
fi
"""


def enter(shared: str, variables: Mapping[str, str], in_place: bool, startup: Startup, image_workdir: str) -> str:
    if in_place:
        return f"{exports(variables)}exec /bin/sh {shlex.quote(f'{shared}/start')}\n"
    # NGC images choose their CUDA compatibility library in the file that BASH_ENV names. It records the choice as a
    # link in the folder _CUDA_COMPAT_PATH, so in a read-only image it is given a folder that it can write to.
    return f"""\
{exports(variables)}\
compat=${{_CUDA_COMPAT_PATH:-/usr/local/cuda/compat}}
if [ -d "$compat/lib.real" ] && [ ! -w "$compat" ]; then
    mkdir {shared}/compat && ln -s "$compat/lib.real" {shared}/compat/
    export _CUDA_COMPAT_PATH={shared}/compat
    export LD_LIBRARY_PATH="{shared}/compat/lib${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
fi
[ ! -e {shared}/{NCCL_FILE} ] || ln -s {shared}/{NCCL_FILE} "$HOME/{nccl.USERS_FILE}" 2>/dev/null
{_home(startup)}\
{_entrypoint(shared, startup, image_workdir) if startup.wrapper else ""}\
[ -z "$BASH_ENV" ] || [ ! -x /bin/bash ] || exec /bin/bash -c 'exec /bin/sh {shared}/start'
exec /bin/sh {shared}/start
"""


def _home(startup: Startup) -> str:
    lines = []
    for command, listed in (("cp -RHnp", startup.home_copies), ("ln -s", startup.home_links)):
        for folder, names in itertools.groupby(sorted(listed, key=posixpath.split), posixpath.dirname):
            place, sources = f'"$HOME"/{shlex.quote(folder)}', shlex.join(f"{startup.home}/{name}" for name in names)
            lines.append(f"{{ mkdir -p {place} && {command} {sources} {place}; }} 2>/dev/null\n")
    return "".join(lines)


def _entrypoint(shared: str, startup: Startup, workdir: str) -> str:
    """Run the entrypoint around a command that only saves its variables, so that one which fails stops nothing."""
    save = ["/bin/sh", f"{shared}/save-variables"]
    command = [*startup.wrapper, *([shlex.join(save)] if startup.takes_a_line else save)]
    return f"""\
echo 'export -p >{shared}/variables' >{shared}/save-variables
limit=$(command -v timeout >/dev/null && echo timeout -s KILL {_ENTRYPOINT_SECONDS})
(cd {shlex.quote(workdir or "/")}; exec $limit {shlex.join(command)}) </dev/null >{shared}/entrypoint.log 2>&1
status=$?
if [ -s {shared}/variables ]; then
    . {shared}/variables
else
    export HVDCTR_ENTRYPOINT="$status $(tail -n 3 {shared}/entrypoint.log)"
fi
"""


def start(
    shared: str, workdir: str, lent_ssh: bool, with_agent: bool, in_place: bool, needs_sshd: bool, programs: str
) -> str:
    """The script that starts sshd. It saves the container's variables, which logins lack without PAM.

    `programs` is a folder to put first on PATH.
    """
    first = f'export PATH="{programs}:$PATH"\n'
    lent = f'export PATH="$PATH:{openssh.MOUNT_POINT}/bin"\n'
    agent = f'({remote_command()}) <"$shared/{relay.TO_AGENT}" >"$shared/{relay.FROM_AGENT}"'
    agent = f'(while read -r _ <"$shared/{relay.NEW_AGENT}"; do {agent}; done &)\n'
    return f"""\
shared={shlex.quote(shared)}
{lent if lent_ssh else ""}\
{first if programs else ""}\
sshd=$(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin command -v sshd)
{f'[ -n "$sshd" ] || {{ echo {NO_SSHD} >&2; exit 127; }}' if needs_sshd else ""}
cd {shlex.quote(workdir)} || exit
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd
unset SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_TTY OLDPWD SHLVL
export PWD
export -p >"$shared/environment"
{agent if with_agent else ""}\
[ -n "$sshd" ] || {{ echo {workers.READY_WITHOUT_SSHD} >&2; exec sleep 2000000000; }}
set -- "$sshd" -De -f "$shared/sshd_config"
# From 9.8 on, a few logins with a wrong key would lock the controller out, and hide what was wrong.
! grep -qis persourcepenalties "$sshd" {openssh.MOUNT_POINT}/libexec/sshd || set -- "$@" -oPerSourcePenalties=no
{_PRETENDED_ROOT if in_place else ""}\
exec "$@"
"""


def login(shared: str) -> str:
    return f"""\
. {shlex.quote(f"{shared}/environment")}
cd "$PWD" 2>/dev/null
[ -n "$SSH_ORIGINAL_COMMAND" ] || exec "$(command -v bash || echo /bin/sh)"
set -- "$SSH_ORIGINAL_COMMAND"
unset SSH_ORIGINAL_COMMAND
exec /bin/sh -c "$1"
"""


def sshd_config(shared: str, port: int) -> str:
    """With only settings that OpenSSH 6.8 knows: it exits on any other."""
    return f"""\
Port {port}
HostKey "{shared}/{HOST_KEY}"
AuthorizedKeysFile "{shared.replace("%", "%%")}/{AUTHORIZED}"
ForceCommand /bin/sh {shlex.quote(f"{shared}/login")}
PidFile none
StrictModes no
UsePAM no
UseDNS no
AuthenticationMethods publickey
PasswordAuthentication no
ChallengeResponseAuthentication no
PermitRootLogin without-password
AllowAgentForwarding no
AllowStreamLocalForwarding no
AllowTcpForwarding no
X11Forwarding no
PermitTunnel no
PermitUserRC no
PrintMotd no
MaxStartups 100
"""
