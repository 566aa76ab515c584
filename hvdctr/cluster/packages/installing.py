"""Running pip in a container of the image on this machine, which is set up as a worker would be."""

import json
import os
import re
import secrets
import shlex
import tarfile
from dataclasses import replace
from pathlib import Path

from hvdctr import runtimes
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL
from hvdctr.cluster.packages.request import Inputs, Request
from hvdctr.cluster.staging import Stager, form_for
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.cluster.workers import workerplan
from hvdctr.cluster.workers.added import PTH, SITE
from hvdctr.cluster.workers.options import WorkerOptions
from hvdctr.cluster.workers.workerplan import PACKAGES, SYSTEM_FOLDER, Contents, Layout
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import startup
from hvdctr.images.build import hostsettings
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.rootless import file_layer
from hvdctr.images.build.worktree import workspace
from hvdctr.images.config import ImageInfo
from hvdctr.images.importing import caches_in_use
from hvdctr.images.source import Source
from hvdctr.images.squashfs.convert import convert
from hvdctr.images.store import LocalImage
from hvdctr.remote.common import etc_hosts, folders
from hvdctr.remote.common.containers import TREE, Node
from hvdctr.remote.common.files import is_within, remove_tree, write_private
from hvdctr.remote.common.folders import SHARED
from hvdctr.remote.common.shell import exports
from hvdctr.remote.host import machine, mountpoints
from hvdctr.remote.squashfs.reader import Image
from hvdctr.runtimes.base import Mount
from hvdctr.workloads import install_packages
from hvdctr.workloads.install_packages import NO_PIP, canonical

_WORK = f"{SHARED}/pip"  # what is too large for the worker's folder, which may be in memory
_NO_PYTHON = 127


def install(request: Request, inputs: Inputs, image: LocalImage, options: WorkerOptions, output: Path) -> None:
    """Write the packages' image."""
    log = BuildLog(verbose=False)
    with caches_in_use(), workspace() as work, Fleet(ConnectOptions(None)) as fleet:
        node, contents = _stage_here(fleet, image, options)
        arguments = [*(f"--requirement={each}" for each in request.files), *request.specs]
        asked = {"prefix": PACKAGES, "pth": PTH, "arguments": arguments, "asked": [*map(canonical, request.named)]}
        files = {"request.json": json.dumps(asked), "install.py": Path(install_packages.__file__).read_text()}
        write_private(work, {**files, **hostsettings.files(_WORK), "packages/": "", "tmp/": ""})
        with log.stage(f"installing {', '.join([*request.specs, *map(os.path.basename, request.files)])} with pip"):
            status = _run(node, contents, work, request.folder, inputs, log)
            outcome = json.loads((work / "request.json").read_bytes())
            if status:
                raise _failure(status, image, log, outcome.get("kept", {}))
            (work / "packages" / SITE).write_bytes(os.fsencode(outcome["site"]))
            with tarfile.open(work / "packages.tar", "w") as tar:
                tar.add(work / "packages", ".")
            convert(Source(ImageInfo(), (file_layer(work / "packages.tar"),), as_is=True), output)
    added, hidden = outcome["added"], outcome["hidden"]
    said = [f"{name} {added[name]}" + (f" (the image has {hidden[name]})" if name in hidden else "") for name in added]
    report.note(report.printable(f"  added {', '.join(sorted(said))}") if said else "  the image has all of that")
    for conflict in re.findall(r"(?m)^\S+ \S+ requires .*, but you have .* which is incompatible", log.tail):
        report.warn(report.printable(conflict), "if the job fails over that, name a version with --pip")


def _stage_here(fleet: Fleet, image: LocalImage, options: WorkerOptions) -> tuple[Node, Contents]:
    connection = fleet.to_host(LOCAL)
    try:
        probes = runtimes.probes(options.runtime, gpus=False) | runtimes.probes(runtimes.AUTO, gpus=False)
        node = connection.call(machine.survey, probes, []).node
    except HvdctrError as error:
        fact = f"pip is to run in the image on this machine, but {error.fact}"
        raise HvdctrError(fact, f"{error.fix}; or put the packages in a recipe", detail=error.detail) from None
    config = image.info.config
    with Image(str(image.path)) as opened:
        found = startup.survey(opened, config)
    stager = Stager(image, options.network, options.cache_limit)
    target = stager.look(connection, node, form_for(node, found.has_closed_files))
    stager.spread([target], need_network=False)
    return node, Contents(
        stager.install(target), "", config.environment, config.workdir, None, found, target.form.owned
    )


def _run(node: Node, contents: Contents, work: Path, current: str, inputs: Inputs, log: BuildLog) -> int:
    wheels = folders.cache() / "pip"
    wheels.mkdir(exist_ok=True)
    mounts = [Mount(str(work), _WORK), Mount(str(work / "packages"), PACKAGES), Mount(str(wheels), f"{SHARED}/wheels")]
    seen = [] if SYSTEM_FOLDER.fullmatch(current) else [current]
    for path in sorted(map(os.path.abspath, inputs.paths)):
        seen += [] if is_within(path, *seen) else [path]
    mounts += [Mount(each, each) for each in seen]
    folder = folders.run() / f"pip-{secrets.token_hex(8)}"
    options = WorkerOptions(gpu_count=0)
    spec, files = workerplan.plan(options, node, Layout(tuple(mounts), current), str(folder), 0, contents)
    variables = {**inputs.variables, "TMPDIR": f"{_WORK}/tmp", "PIP_CACHE_DIR": f"{SHARED}/wheels", "PIP_USER": "0"}
    files["start"] = f"""\
{exports(variables)}\
. {_WORK}/host.sh
umask 022
cd {shlex.quote(current)} 2>/dev/null
exec python3 {_WORK}/install.py {_WORK}/request.json
"""
    files |= {etc_hosts.COPY: etc_hosts.host_file(), "pip/": "", "packages/": "", "wheels/": ""}
    runtime = runtimes.RUNTIMES[node.runtime]
    command = runtime.command(replace(spec, name=f"hvdctr-{folder.name}", unlimited_memlock=False), node)
    try:
        write_private(folder / "shared", files)
        write_private(folder, command.files)
        if runtime.image_form == TREE:
            mountpoints.clear_the_way(contents.root, [(each, each) for each in seen])
            mountpoints.make_for(contents.root, command.mount_points)
        return log.run(command.argv, {**(os.environ if command.inherit_env else {}), **command.env}, command.stop)
    finally:
        remove_tree(folder)


def _failure(status: int, image: LocalImage, log: BuildLog, kept: dict[str, str]) -> HvdctrError:
    if status in (NO_PIP, _NO_PYTHON):
        lacking = "pip" if status == NO_PIP else "python3"
        return HvdctrError(f"{image.name} has no {lacking}", "install it in the image's recipe", detail=log.tail)
    if in_the_way := [name for name in kept if log.has_said(f"(constraint) {name}==")]:
        name = in_the_way[0]
        fact = f"these packages need another {name} than the image's {kept[name]}"
        fix = f"choose versions that suit it, or take its line out; to replace it after all, add --pip {name}"
        return HvdctrError(fact, fix, detail=log.tail)
    fix = "see its words above; for a package index or a proxy, set PIP_INDEX_URL or https_proxy here"
    return HvdctrError("pip could not install the packages", fix, detail=log.tail)
