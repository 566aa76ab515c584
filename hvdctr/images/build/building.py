"""`hvdctr build`: from a recipe or a Dockerfile to a stored image."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from hvdctr import runtimes
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import store
from hvdctr.images.build import bootstrap, dockerbuild, recipe, rootless, steps
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.recipe import Recipe
from hvdctr.images.build.worktree import workspace
from hvdctr.images.config import DEFAULT_PATH, ImageConfig, ImageInfo, oci_architecture
from hvdctr.images.importing import caches_in_use, check_output, write_image
from hvdctr.images.layers import layercache
from hvdctr.images.layers.compress import COMPRESSORS
from hvdctr.images.origins import Origin, state_of
from hvdctr.images.source import Layer, Source, layer_of
from hvdctr.images.sources import daemon, opening, reference
from hvdctr.images.sources.reference import DaemonImage, FileImage, Reference, RegistryImage
from hvdctr.images.store import Record
from hvdctr.remote.common.containers import Node
from hvdctr.remote.host import machine

_WRITING_SECONDS = 30
_ROOTLESS = {"auto": ["enroot", "bwrap"], "rootless": ["enroot", "bwrap"], "enroot": ["enroot"], "bwrap": ["bwrap"]}


@dataclass(frozen=True)
class BuildOptions:
    name: str | None = None
    output: Path | None = None
    base: str | None = None
    settings: Mapping[str, str] = field(default_factory=dict)
    builder: str = "auto"
    compression: str = "zstd"
    fresh: bool = False  # use no cached step
    force: bool = False  # replace the output
    verbose: bool = False


@dataclass(frozen=True)
class Bootstrap:
    release: str
    tool: str

    def __str__(self) -> str:
        return f"Debian {self.release}, bootstrapped with {self.tool}"

    def source(self, log: BuildLog, fresh: bool) -> Source:
        config = ImageConfig(architecture=oci_architecture(), env={"PATH": DEFAULT_PATH}, cmd=("bash",))
        layer = rootless.file_layer(bootstrap.base_tar(self.release, self.tool, log, fresh))
        return Source(ImageInfo(config=config), (layer,))


@dataclass(frozen=True)
class BuildPlan:
    recipe: Recipe
    name: str
    base: Reference | Bootstrap
    node: Node | None  # the machine and its rootless runtime; None for Docker
    options: BuildOptions


def plan(recipe_name: str, options: BuildOptions) -> BuildPlan:
    """Decide everything, and refuse what can be refused, before any slow work."""
    loaded = recipe.load(recipe_name)
    named_base = loaded.base(options.settings)
    for step in loaded.file.steps:
        if step.files:
            steps.copy_source(loaded, step.files)
    name = store.check_name(options.name or loaded.name)
    if options.output:
        check_output(options.output, options.force)
    tool = bootstrap.available_tool() if loaded.file.bootstrap and not options.base else None
    base: Reference | Bootstrap
    if tool:
        base = Bootstrap(loaded.file.bootstrap, tool)
    elif options.base or named_base:
        base = _base_reference(options.base or named_base, Path() if options.base else loaded.path.parent)
    elif loaded.file.bootstrap:
        base = reference.parse_registry(f"debian:{loaded.file.bootstrap}")
    else:
        raise HvdctrError(f"{loaded.path} names no base image", "add `base: IMAGE` to it, or pass --base")
    return BuildPlan(loaded, name, base, _rootless_node(options.builder), options)


def _base_reference(text: str, folder: Path) -> Reference:
    if record := store.find(text):
        if record.docker_id and record.open().docker_id and daemon.has_image(record.docker_id):
            return DaemonImage(record.docker_id)
        return FileImage(record.open().path)
    if text in recipe.bundled():
        raise HvdctrError(f"the base image {text} has not been built", f"run `hvdctr build {text}` first")
    found = reference.parse(text, folder)
    return DaemonImage(text) if isinstance(found, RegistryImage) and daemon.has_image(text) else found


def _rootless_node(builder: str) -> Node | None:
    if builder in ("auto", "docker"):
        try:
            with daemon.connected():
                return None
        except daemon.NoDaemon as error:
            if builder == "docker":
                raise HvdctrError(error.fact, f"{error.fix}; or pass --builder rootless") from None
    try:
        return machine.node(runtimes.probes(*_ROOTLESS[builder]))
    except HvdctrError as error:
        detail = ("docker: no daemon that you can reach\n" if builder == "auto" else "") + error.detail
        raise HvdctrError(f"cannot build here: {error.fact}", error.fix, detail=detail) from None


def build(plan: BuildPlan) -> Record:
    loaded, options = plan.recipe, plan.options
    is_bundled = loaded.path in recipe.bundled().values()
    copied = tuple(os.path.abspath(loaded.path.parent / step.files.source) for step in loaded.file.steps if step.files)
    origin = Origin(
        kind="bundled" if is_bundled else "recipe",
        file=loaded.name if is_bundled else os.path.abspath(loaded.path),
        copied=copied,
        state=state_of(loaded.path, copied),  # before the build, during which they may be edited
        name=options.name,
        base=os.path.abspath(plan.base.path) if options.base and isinstance(plan.base, FileImage) else options.base,
        settings=dict(options.settings),
        builder=options.builder,
    )
    return store.with_origin(_build(plan), origin)


def _build(plan: BuildPlan) -> Record:
    usual = sum(step.takes for step in plan.recipe.file.steps)
    usual += _WRITING_SECONDS + bootstrap.USUAL_SECONDS * isinstance(plan.base, Bootstrap) if usual else 0
    options, log, label = plan.options, BuildLog(plan.options.verbose, usual), f"recipe:{plan.recipe.name}"
    with caches_in_use():
        base = plan.base.source(log, options.fresh) if isinstance(plan.base, Bootstrap) else plan.base
        if plan.node:
            with opening.opened(base) as source:
                planned = steps.plan(plan.recipe, source.info.config)
                built = rootless.build(source, planned, label, plan.node, log, options.fresh)
                return write_image(
                    _without_host_keys(built), plan.name, options.output, options.compression, options.force
                )
        with daemon.connected() as api, workspace() as folder:
            image = dockerbuild.base_image(api, base, log)
            planned = steps.plan(plan.recipe, dockerbuild.config_of(api, image))
            # Where the base's layers are still to be packed, all have to be saved from Docker anyway.
            below = daemon.existing(api, image)["RootFS"].get("Layers") or []
            layers = folder if all(layercache.has(each, COMPRESSORS[options.compression]) for each in below) else None
            image = dockerbuild.build(api, image, planned, log, options.fresh, layers)
            return _from_daemon(image, label, plan.name, options, layers)


def dockerfile_name(dockerfile: Path, options: BuildOptions) -> str:
    """The name that a Dockerfile's image will have. Refuses what `build_dockerfile` cannot do."""
    if not dockerfile.is_file():
        raise HvdctrError(f"there is no Dockerfile at {dockerfile}", "check the path after -f")
    if options.base or options.builder not in ("auto", "docker"):
        raise UsageError("a Dockerfile names its own base, and needs Docker", "write a recipe to choose either")
    if options.output:
        check_output(options.output, options.force)
    given = options.output.stem if options.output else dockerfile.absolute().parent.name
    return store.check_name(options.name or recipe.plain_name(given))


def build_dockerfile(dockerfile: Path, context: Path | None, options: BuildOptions) -> Record:
    name = dockerfile_name(dockerfile, options)
    context = context or dockerfile.absolute().parent
    if not context.is_dir():
        raise UsageError(
            f"the build context {context} is not a folder", "after -f DOCKERFILE, name a folder or nothing"
        )
    origin = Origin(kind="dockerfile", file=os.path.abspath(dockerfile), state=state_of(dockerfile, ()))
    try:
        with daemon.connected() as api:
            log = BuildLog(options.verbose)
            image = dockerbuild.build_dockerfile(api, dockerfile, context, options.settings, log, options.fresh)
    except daemon.NoDaemon as error:
        fix = "write it as a recipe, which needs no Docker; or build it elsewhere, and import the file of `docker save`"
        raise HvdctrError(f"a Dockerfile needs Docker, and {error.fact}", f"{fix}; or {error.fix}") from None
    with caches_in_use():
        return store.with_origin(_from_daemon(image, f"dockerfile:{dockerfile.name}", name, options), origin)


def _from_daemon(image: str, label: str, name: str, options: BuildOptions, layers: Path | None = None) -> Record:
    """`layers` is a folder that has some of the image's layers, each under its digest."""

    def nearest(layer: Layer) -> Layer:
        path = layers and layers / layer.key
        return replace(rootless.file_layer(path), key=layer.key, compressed=False) if path and path.exists() else layer

    with daemon.connected() as api:
        dockerbuild.tag(api, image, options.name or f"hvdctr/{name}")
    with opening.opened(DaemonImage(image)) as source:
        labelled = Source(source.info.model_copy(update={"source": label}), tuple(map(nearest, source.layers)))
        return write_image(
            _without_host_keys(labelled), name, options.output, options.compression, options.force, docker_id=image
        )


def _without_host_keys(source: Source) -> Source:
    """A recipe's steps remove ssh host keys as they go. This removes those of a Dockerfile, or of an untouched base."""
    kinds = ("dsa", "ecdsa", "ed25519", "rsa")
    whiteouts = {f"etc/ssh/.wh.ssh_host_{kind}_key{end}": "" for kind in kinds for end in ("", ".pub")}
    return Source(source.info, (*source.layers, layer_of(whiteouts)))
