"""Building with Docker.

A recipe's step is a container that is run and committed. Through the SDK's `build` a step could be given the host's
CA bundle only by copying it into a layer; here it lies in a folder that is gone before the commit.
"""

import contextlib
import hashlib
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import docker
import docker.errors
import docker.utils

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images.build import dockerlayer, hostsettings
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.steps import WORK_FOLDER, PlannedStep
from hvdctr.images.build.worktree import merged
from hvdctr.images.config import ImageConfig
from hvdctr.images.source import Source, add_texts
from hvdctr.images.sources import daemon, opening
from hvdctr.images.sources.reference import DaemonImage, Reference, RegistryImage
from hvdctr.remote.host.docker import import_image
from hvdctr.remote.host.prune import BUILD_REPOSITORY

_ENTRYPOINT = ["/bin/sh", "-c", f"/bin/sh {WORK_FOLDER}/step.sh && rm -rf {WORK_FOLDER}"]
_BUILDKIT_SYNTAX = re.compile(
    rb"(?im)^\s*(?:RUN|COPY|ADD)\s+(?:--\S+\s+)*?"
    rb"(--(?:mount|network|security|device|link|chmod|parents|exclude|checksum|keep-git-dir|unpack)|<<)"
)
_DOCKERS_OWN = ("HOME", "PATH")  # which a build argument must not change for the docker command


def base_image(api: docker.APIClient, base: Reference | Source, log: BuildLog) -> str:
    """Pull or load a base into Docker unless it is there, and return its id."""
    if isinstance(base, DaemonImage):
        name = base.name
    elif isinstance(base, RegistryImage):
        name = str(base)
        if daemon.inspect(api, name) is None:
            with log.stage(f"pulling {base}"):
                daemon.pull(api, base)
    else:
        with opening.opened(base) as source:
            identity = repr(([layer.key for layer in source.layers], source.info.config))
            name = f"{BUILD_REPOSITORY}:{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
            if daemon.inspect(api, name) is None:
                _load(api, source, name, log)
    return str(daemon.existing(api, name)["Id"])


def _load(api: docker.APIClient, source: Source, name: str, log: BuildLog) -> None:
    with log.stage("loading the base into Docker"):
        with merged(source.layers) as image:
            import_image(image, f"{name}-files")
        _commit(api, f"{name}-files", PlannedStep("settings", source.info.config), name, log)
        api.remove_image(f"{name}-files")


def config_of(api: docker.APIClient, image: str) -> ImageConfig:
    found = daemon.existing(api, image)
    return ImageConfig.from_oci(found["Config"], found["Architecture"])


def build(
    api: docker.APIClient, image: str, steps: Sequence[PlannedStep], log: BuildLog, fresh: bool, layers: Path | None
) -> str:
    """Run the steps on an image, and return the id of the result.

    The folder `layers` gets the layers that could be read as they were made, each named by its digest in Docker.
    """
    for number, step in enumerate(steps, 1):
        heading = f"step {number}/{len(steps)}: {step.title}"
        name = f"{BUILD_REPOSITORY}:{step.key(image)[:32]}"
        if daemon.inspect(api, name) and not fresh:
            report.note(f"{heading} (cached)")
            log.pace.skip(step.takes)
        else:
            with log.stage(heading, step.takes):
                log.check(_commit(api, image, step, name, log, layers), heading)
        image = daemon.existing(api, name)["Id"]
    return image


def _commit(
    api: docker.APIClient, image: str, step: PlannedStep, name: str, log: BuildLog, layers: Path | None = None
) -> int:
    """Run a step in a container and return its exit status. If that is 0, commit the container as `name`."""
    below = daemon.existing(api, image)["Config"] or {}
    container = api.create_container(
        image,
        entrypoint=_ENTRYPOINT,
        command=below.get("Cmd"),  # a commit takes missing settings from the container, so it must not add any
        user="0:0" if below.get("User") else None,
        host_config=api.create_host_config(network_mode="host", runtime=_plain_runtime(api)),
        use_config_proxy=False,
    )["Id"]
    try:
        if step.script:
            with tempfile.TemporaryFile() as archive:
                _write_work_folder(archive, step)
                api.put_archive(container, "/", archive)
            output = api.attach(container, stream=True, logs=True)
            api.start(container)
            for piece in output:
                log.write(piece)
            if status := int(api.wait(container)["StatusCode"]):
                return status
        repository, tag = name.split(":")
        api.commit(container, repository, tag, message=step.title, conf=_docker_config(below, step.config))
        made = daemon.existing(api, name)["RootFS"]["Layers"][len(daemon.existing(api, image)["RootFS"]["Layers"]) :]
        if layers and made:  # a step that changes no file makes none
            with (layers / "partial").open("wb") as stream:
                is_whole = dockerlayer.write(api, container, name, stream)
            if is_whole:
                (layers / "partial").replace(layers / made[0])
        return 0
    finally:
        with contextlib.suppress(docker.errors.APIError):
            api.remove_container(container, force=True, v=True)


def _plain_runtime(api: docker.APIClient) -> str | None:
    """Where NVIDIA's runtime is the default, it would leave empty copies of the driver's files in each layer."""
    return "runc" if "nvidia" in api.info().get("DefaultRuntime", "") else None


def _docker_config(below: Mapping[str, Any], config: ImageConfig) -> dict[str, Any]:
    return {
        **below,
        "Env": [f"{name}={value}" for name, value in config.environment.items()],
        "Entrypoint": list(config.entrypoint),
        "Cmd": list(config.cmd),
        "WorkingDir": config.workdir,
        "Labels": config.labels,
        "User": config.user,
    }


def _write_work_folder(archive: IO[bytes], step: PlannedStep) -> None:
    prefix = WORK_FOLDER.lstrip("/") + "/"
    with tarfile.open(fileobj=archive, mode="w") as tar:
        add_texts(tar, {prefix + name: text for name, text in {"step.sh": step.script, **hostsettings.files()}.items()})
        for path, member in step.copied_members():
            member.name = prefix + member.name
            with path.open("rb") if member.isreg() else contextlib.nullcontext() as stream:
                tar.addfile(member, stream)
    archive.seek(0)


def build_dockerfile(
    api: docker.APIClient, dockerfile: Path, context: Path, arguments: Mapping[str, str], log: BuildLog, fresh: bool
) -> str:
    """Build a user's own Dockerfile. Docker keeps proxy arguments out of the image and its history."""
    with log.stage(f"building {dockerfile}"):
        if found := _BUILDKIT_SYNTAX.search(dockerfile.read_bytes().replace(b"\r", b"").replace(b"\\\n", b" ")):
            return _with_buildkit(dockerfile, context, arguments, log, fresh, found[1].decode())
        events = api.build(
            str(context),
            dockerfile=str(dockerfile.absolute()),
            buildargs={**hostsettings.proxies(), **arguments},
            network_mode="host",
            nocache=fresh,
            rm=True,
            forcerm=True,
            decode=True,
        )
        image = ""
        try:
            for event in daemon.checked(events, "build", "mend the Dockerfile; --verbose shows all output"):
                log.write(event.get("stream", "").encode())
                image = event.get("aux", {}).get("ID", image)
        except HvdctrError as error:
            raise HvdctrError(error.fact, error.fix, detail=log.tail) from None
    return image


def _with_buildkit(
    dockerfile: Path, context: Path, arguments: Mapping[str, str], log: BuildLog, fresh: bool, feature: str
) -> str:
    """Build through the docker command, since the SDK knows only the older builder."""
    fact = f"the Dockerfile uses {feature}, which needs BuildKit"
    if not (program := shutil.which("docker")):
        raise HvdctrError(f"{fact}, and there is no docker command here", "install it, with its buildx plugin")
    values = {**hostsettings.proxies(), **arguments}  # given as variables, since they may be secrets
    named = (f"{name}={value}" if name in _DOCKERS_OWN else name for name, value in values.items())
    env = {**os.environ, **{name: value for name, value in values.items() if name not in _DOCKERS_OWN}}
    with tempfile.TemporaryDirectory(prefix="hvdctr-build-") as folder:
        argv = [program, "build", f"--file={dockerfile.absolute()}", f"--iidfile={folder}/id", "--network=host"]
        argv += [*(["--no-cache"] if fresh else []), *(f"--build-arg={each}" for each in named)]
        status = log.run([*argv, str(context.absolute())], env | {"DOCKER_BUILDKIT": "1", "BUILDKIT_PROGRESS": "plain"})
        if status and log.has_said("buildx component is missing"):
            raise HvdctrError(f"{fact}, and Docker's buildx plugin is missing", "install docker-buildx-plugin")
        log.check(status, f"building {dockerfile}")
        return Path(folder, "id").read_text().strip()


def tag(api: docker.APIClient, image: str, name: str) -> None:
    repository, version = docker.utils.parse_repository_tag(name)
    try:
        api.tag(image, repository, version)
    except docker.errors.APIError:
        raise UsageError(f"Docker does not accept the name {name!r}", "use lower case, as in team/image:v1") from None
