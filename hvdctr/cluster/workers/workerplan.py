"""Working out a worker's container from the user's options and a host's facts. Nothing here touches a machine."""

import hashlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hvdctr import runtimes
from hvdctr.cluster.keys import Keys, fingerprint
from hvdctr.cluster.network import NetworkOptions
from hvdctr.cluster.transport.connection import remote_command
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import etc_hosts, facts
from hvdctr.remote.common.containers import Node
from hvdctr.remote.common.facts import Gpu
from hvdctr.remote.common.files import is_within
from hvdctr.remote.common.folders import SHARED
from hvdctr.remote.common.shell import exports
from hvdctr.remote.host import jobfolder, openssh, relay
from hvdctr.remote.host.keys import AUTHORIZED, HOST_KEY
from hvdctr.runtimes.base import ContainerSpec, Mount
from hvdctr.runtimes.common import DISABLE_REQUIRE

NO_SSHD = "hvdctr-no-sshd"
_HOME = f"{SHARED}/home"
# Mounting the current folder there would hide the image's own.
SYSTEM_FOLDER = re.compile(r"/(dev|etc|opt|proc|run|sys|var)?|(/usr(/local)?)?(/s?bin|/lib|/lib64|/share)?")

# Under `enroot start --root` there is one user id, and sshd drops each login once it finds that it could not become
# another. So it gets a view of its own, in which its account and the user's are root too.
_PRETENDED_ROOT = """\
if [ "$(id -u)" = 0 ] && read -r _ real count </proc/self/uid_map && [ "$count" = 1 ]; then
    awk -F: -v OFS=: -v real="$real" '$1 == "sshd" || $3 == real { $3 = $4 = 0 } 1' /etc/passwd >"$shared/passwd"
    exec unshare --mount sh -c 'mount --bind "$0" /etc/passwd && exec "$@"' "$shared/passwd" "$@"
fi
"""


@dataclass(frozen=True)
class WorkerOptions:
    runtime: str = "auto"
    mounts: tuple[Mount, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    folder: str | None = None  # the user's current folder, mounted on the nodes that have it
    workdir: str | None = None  # where logins start; by default that folder, or else the image's
    gpu_count: int | None = None
    gpu_ids: tuple[str, ...] | None = None
    network: NetworkOptions = field(default_factory=NetworkOptions)  # for a free port, and for passing the image on
    for_one_job: bool = False  # then it starts an agent, which is reached through its host's

    @property
    def host_paths(self) -> list[str]:
        return [mount.source for mount in self.mounts] + ([self.folder] if self.folder else [])


@dataclass(frozen=True)
class Layout:
    """The mounts and the working folder on one node."""

    mounts: tuple[Mount, ...]
    workdir: str | None


@dataclass(frozen=True)
class Contents:
    """What a worker is made of."""

    root: str = ""  # the staged image
    digest: str = ""  # by which a launch tells whether its workers are alike
    env: Mapping[str, str] = field(default_factory=dict)
    workdir: str = ""
    lent: openssh.LentSsh | None = None


def choose_gpus(options: WorkerOptions, node: Node) -> tuple[Gpu, ...]:
    if node.gpu_problem and options.gpu_count != 0:
        raise facts.driver_error(node.gpu_problem)
    named = {name: gpu for gpu in node.gpus for name in (str(gpu.number), gpu.uuid)}
    if options.gpu_ids is not None:
        if missing := [name for name in options.gpu_ids if name not in named]:
            have = ", ".join(str(gpu.number) for gpu in node.gpus) or "none"
            raise HvdctrError(
                f"there is no GPU {missing[0]}", f"give --gpu-ids from those that nvidia-smi lists: {have}"
            )
        return tuple(dict.fromkeys(named[name] for name in options.gpu_ids))
    allowed, limit = node.gpus, "nvidia-smi lists"
    if node.cuda_visible_devices is not None:  # on a shared machine, the others are other people's
        uuids = facts.visible(node.cuda_visible_devices, {str(gpu.number): gpu.uuid for gpu in node.gpus})
        allowed, limit = tuple(named.get(uuid) or Gpu(-1, uuid) for uuid in uuids), "CUDA_VISIBLE_DEVICES allows"
    if (options.gpu_count or 0) > len(allowed):
        fact = f"--gpus asks for {options.gpu_count}, and {limit} {len(allowed)}"
        raise HvdctrError(fact, "ask for fewer, or name them with --gpu-ids")
    return allowed[: options.gpu_count]


def choose_layout(options: WorkerOptions, node: Node, missing: list[str], copy: str | None = None) -> Layout:
    """Choose the mounts and the working folder. `copy` is where a host that does not share the folder has a copy."""
    if lacking := [mount.source for mount in options.mounts if mount.source in missing]:
        raise HvdctrError(f"there is no {lacking[0]} to mount", "make it on this host, or leave that --mount out")
    if copy and options.folder:
        others = [each for each in options.mounts if each.target != options.folder]
        return Layout((*others, Mount(copy, options.folder)), options.workdir or options.folder)
    folder = None if options.folder in missing else options.folder
    if not runtimes.starts_image(node.runtime):
        return Layout((), options.workdir or folder)
    if folder is None or SYSTEM_FOLDER.fullmatch(folder):
        return Layout(options.mounts, options.workdir)
    covered = any(is_within(folder, mount.target) and mount.source == mount.target for mount in options.mounts)
    taken = any(mount.target == folder for mount in options.mounts)
    return Layout(options.mounts + (() if covered or taken else (Mount(folder, folder),)), options.workdir or folder)


def with_job_folder(layout: Layout, folder: str, code: str | None) -> tuple[Layout, list[str]]:
    """Mount the ~ in a job's own folder, and its clone at `code` in the working folder.

    Also returns the folders to make on the host for mount points, or Docker would make them as root.
    """
    mounts, points = list(layout.mounts), []
    if not any(each.target == _HOME for each in mounts):
        mounts.append(Mount(f"{folder}/{jobfolder.HOME}", _HOME))
    if code:
        if not layout.workdir:
            fix = "run it from your own, or give --workdir"
            raise HvdctrError("the job has no working folder to put the code in", fix)
        mounts.append(Mount(f"{folder}/{jobfolder.CODE}", f"{layout.workdir}/{code}"))
        points.append(_on_host(mounts[-1].target, mounts))
    above = [_on_host(each.target, mounts) for each in layout.mounts]
    points += [os.path.dirname(each) for each in above if each and is_within(each, f"{folder}/{jobfolder.WORK}")]
    return Layout(tuple(mounts), layout.workdir), [each for each in points if each]


def _on_host(target: str, mounts: Sequence[Mount]) -> str | None:
    """Where on the host a mount point is, if it lies in another mount."""
    around = [each for each in mounts if is_within(os.path.dirname(target), each.target)]
    outer = max(around, key=lambda each: len(each.target), default=None)
    return outer.source + target.removeprefix(outer.target) if outer else None


def settings(options: WorkerOptions, node: Node, layout: Layout, image_digest: str, keys: Keys) -> dict[str, str]:
    """What must be equal for a running worker to be the one that is asked for."""
    assert keys.host
    return {
        "image": image_digest,
        "runtime": node.runtime,
        "mounts": " ".join(sorted(map(str, layout.mounts))),
        "working folder": layout.workdir or "",
        "variables": hashlib.sha256(repr(sorted(options.env.items())).encode()).hexdigest(),
        "GPUs": ",".join(gpu.uuid for gpu in choose_gpus(options, node)),
        "keys": f"{fingerprint(keys.authorized)} {fingerprint(keys.host.public)}",
    }


def plan(
    options: WorkerOptions, node: Node, layout: Layout, folder: str, port: int, contents: Contents
) -> tuple[ContainerSpec, dict[str, str]]:
    """The container, and the files that it is to see. `folder` is the worker's folder on the host."""
    in_place = not runtimes.starts_image(node.runtime)
    shared = f"{folder}/shared" if in_place else SHARED
    ours = [Mount(f"{folder}/shared", SHARED)]
    if not any(mount.target in ("/etc", "/etc/hosts") for mount in layout.mounts):
        ours.append(Mount(f"{folder}/shared/{etc_hosts.COPY}", "/etc/hosts", read_only=True))
    if lent := contents.lent:
        ours.append(Mount(lent.folder, openssh.MOUNT_POINT, read_only=True))
        if lent.empty_folder and runtimes.RUNTIMES[node.runtime].runs_as_root(node):
            ours.append(Mount(f"{lent.folder}/empty", lent.empty_folder, read_only=True))
    spec = ContainerSpec(
        name=f"hvdctr-{node.uid}-{port}",
        root=contents.root,
        command=("/bin/sh", f"{shared}/enter"),
        scratch=folder,
        image_env={**contents.env, **{k: v for k, v in options.env.items() if k == DISABLE_REQUIRE}},
        home=f"{shared}/home",
        mounts=(*layout.mounts, *ours),
        gpus=choose_gpus(options, node),
    )
    # The user's variables may be secrets, so they go through a private file and not through the runtime's arguments.
    own = {"HOME": spec.home, "USER": node.user, "LOGNAME": node.user, "HVDCTR_IMAGE": contents.digest}
    own["HVDCTR_MOUNTS"] = "\n".join(mount.target for mount in layout.mounts)
    variables = {**({} if in_place else own), **options.env, "HVDCTR_WORKER": str(port)}
    workdir = layout.workdir or contents.workdir or "/"
    files = {
        "home/": "",
        "enter": _enter_script(shared, variables, in_place),
        "start": _start_script(shared, workdir, bool(contents.lent), options.for_one_job, in_place),
        "login": _login_script(shared),
        "sshd_config": _sshd_config(shared, port),
    }
    if options.for_one_job:
        files |= {f"downloads/{each}/": "" for each in jobfolder.DOWNLOADS}
        files |= {f"{relay.TO_AGENT}|": "", f"{relay.FROM_AGENT}|": ""}
    return spec, files


def _enter_script(shared: str, variables: Mapping[str, str], in_place: bool) -> str:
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
[ -z "$BASH_ENV" ] || [ ! -x /bin/bash ] || exec /bin/bash -c 'exec /bin/sh {shared}/start'
exec /bin/sh {shared}/start
"""


def _start_script(shared: str, workdir: str, lent_ssh: bool, with_agent: bool, in_place: bool) -> str:
    """The script that starts sshd. It saves the container's variables, which logins lack without PAM."""
    lent = f'export PATH="$PATH:{openssh.MOUNT_POINT}/bin"\n'
    agent = f'( ({remote_command()}) <"$shared/{relay.TO_AGENT}" >"$shared/{relay.FROM_AGENT}" & )\n'
    return f"""\
shared={shlex.quote(shared)}
{lent if lent_ssh else ""}\
sshd=$(PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin command -v sshd) || {{ echo {NO_SSHD} >&2; exit 127; }}
cd {shlex.quote(workdir)} || exit
[ "$(id -u)" != 0 ] || mkdir -p /run/sshd
unset SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_TTY OLDPWD SHLVL
export PWD
export -p >"$shared/environment"
{agent if with_agent else ""}\
set -- "$sshd" -De -f "$shared/sshd_config"
# From 9.8 on, a few logins with a wrong key would lock the controller out, and hide what was wrong.
! grep -qis persourcepenalties "$sshd" {openssh.MOUNT_POINT}/libexec/sshd || set -- "$@" -oPerSourcePenalties=no
{_PRETENDED_ROOT if in_place else ""}\
exec "$@"
"""


def _login_script(shared: str) -> str:
    return f"""\
. {shlex.quote(f"{shared}/environment")}
cd "$PWD" 2>/dev/null
[ -n "$SSH_ORIGINAL_COMMAND" ] || exec "$(command -v bash || echo /bin/sh)"
set -- "$SSH_ORIGINAL_COMMAND"
unset SSH_ORIGINAL_COMMAND
exec /bin/sh -c "$1"
"""


def _sshd_config(shared: str, port: int) -> str:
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
PermitRootLogin prohibit-password
DisableForwarding yes
PermitTunnel no
PermitUserRC no
PrintMotd no
MaxStartups 100
"""
