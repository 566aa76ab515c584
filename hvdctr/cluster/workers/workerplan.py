"""Working out a worker's container from the user's options and a host's facts. Nothing here touches a machine."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hvdctr import runtimes
from hvdctr.cluster.keys import Keys, fingerprint
from hvdctr.cluster.workers import scripts
from hvdctr.cluster.workers.options import WorkerOptions, in_copy
from hvdctr.core.errors import HvdctrError
from hvdctr.images.startup import Startup
from hvdctr.remote.common import etc_hosts, facts
from hvdctr.remote.common.containers import TREE, Node
from hvdctr.remote.common.facts import Gpu
from hvdctr.remote.common.files import is_within
from hvdctr.remote.common.folders import SHARED
from hvdctr.remote.host import jobfolder, openssh, relay, writable
from hvdctr.runtimes.base import ContainerSpec, Mount
from hvdctr.runtimes.common import DISABLE_REQUIRE

_HOME = f"{SHARED}/home"
PACKAGES = f"{SHARED}/packages"
DOWNLOADS = f"{SHARED}/{jobfolder.DOWNLOADED}"
# Mounting the current folder there would hide the image's own.
SYSTEM_FOLDER = re.compile(r"/(dev|etc|opt|proc|run|sys|var)?|(/usr(/local)?)?(/s?bin|/lib|/lib64|/share)?")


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
    startup: Startup = field(default_factory=Startup)
    owned: bool = False  # a Docker image whose files are the user's
    workdir_copy: str | None = None  # on the host
    downloads: str | None = None  # the host's lasting folder for what frameworks download
    packages: tuple[Mount, ...] = ()  # those of --pip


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
    if options.environment:
        options.environment.require(missing)
        if copy and options.folder:  # nothing can be mounted, so the copy has a path of its own
            return Layout((), in_copy(options.workdir or options.folder, options.folder, copy))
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
        "environment": " ".join(options.environment.needed) if options.environment else "",
        "mounts": " ".join(sorted(map(str, layout.mounts))),
        "working folder": layout.workdir or "",
        "variables": hashlib.sha256(repr(sorted(options.env.items())).encode()).hexdigest(),
        "GPUs": ",".join(gpu.uuid for gpu in choose_gpus(options, node)),
        "writable": str(options.writable),
        "keys": f"{fingerprint(keys.authorized)} {fingerprint(keys.host.public)}",
    }


def plan(
    options: WorkerOptions, node: Node, layout: Layout, folder: str, port: int, contents: Contents
) -> tuple[ContainerSpec, dict[str, str]]:
    """The container, and the files that it is to see. `folder` is the worker's folder on the host."""
    runtime, in_place = runtimes.RUNTIMES[node.runtime], not runtimes.starts_image(node.runtime)
    shared = f"{folder}/shared" if in_place else SHARED
    ours = [Mount(f"{folder}/shared", SHARED)]
    if not any(mount.target in ("/etc", "/etc/hosts") for mount in layout.mounts):
        ours.append(Mount(f"{folder}/shared/{etc_hosts.COPY}", "/etc/hosts", read_only=True))
    if lent := contents.lent:
        ours.append(Mount(lent.folder, openssh.MOUNT_POINT, read_only=True))
        if lent.empty_folder and runtime.runs_as_root(node):
            ours.append(Mount(f"{lent.folder}/empty", lent.empty_folder, read_only=True))
    if contents.workdir_copy:
        ours.append(Mount(contents.workdir_copy, os.path.normpath(contents.workdir)))
    if contents.downloads:
        ours.append(Mount(contents.downloads, DOWNLOADS))
    has_own_tree = options.writable and runtime.image_form == TREE and not runtime.has_own_overlay
    spec = ContainerSpec(
        name=f"hvdctr-{node.uid}-{port}",
        root=f"{folder}/{writable.ROOT}" if has_own_tree else contents.root,
        command=("/bin/sh", f"{shared}/enter"),
        scratch=folder,
        image_env={**contents.env, **{k: v for k, v in options.env.items() if k == DISABLE_REQUIRE}},
        home=f"{shared}/home",
        mounts=(*layout.mounts, *ours, *contents.packages),
        gpus=choose_gpus(options, node),
        writable=options.writable,
        owned=contents.owned,
    )
    # The user's variables may be secrets, so they go through a private file and not through the runtime's arguments.
    own = {"HOME": spec.home, "USER": node.user, "LOGNAME": node.user, "HVDCTR_IMAGE": contents.digest}
    own["HVDCTR_GPUS"] = str(len(spec.gpus))
    own["HVDCTR_MOUNTS"] = "\n".join(mount.target for mount in layout.mounts)
    if options.environment:
        own = {**options.environment.variables, "HVDCTR_GPUS": own["HVDCTR_GPUS"], facts.ON_HOST: "1"}
    variables = {**({} if in_place and not options.environment else own), **options.env, "HVDCTR_WORKER": str(port)}
    workdir = layout.workdir or contents.workdir or "/"
    programs = f"{PACKAGES}/bin" if contents.packages else ""
    files = {
        "home/": "",
        **({"packages/": ""} if contents.packages else {}),
        "enter": scripts.enter(shared, variables, in_place, contents.startup, contents.workdir),
        "start": scripts.start(
            shared, workdir, bool(contents.lent), options.for_one_job, in_place, bool(options.needs_sshd), programs
        ),
        "login": scripts.login(shared),
        "sshd_config": scripts.sshd_config(shared, port),
    }
    if (for_nccl := {**node.nccl.settings, **{name: f"{shared}/{name}" for name in node.nccl.files}}) and not in_place:
        files |= {**node.nccl.files, scripts.NCCL_FILE: "".join(f"{name}={x}\n" for name, x in for_nccl.items())}
    if options.for_one_job:
        files |= {f"{jobfolder.DOWNLOADED}/{each}/": "" for each in jobfolder.DOWNLOADS}
        files |= {f"{each}|": "" for each in (relay.TO_AGENT, relay.FROM_AGENT, relay.NEW_AGENT)}
    else:
        files["compiled/"] = ""  # for hvdctr.remote.boot
    return spec, files
