"""A recipe's steps as shell scripts. Both builders run these, and the Dockerfiles hold the same commands."""

import hashlib
import io
import os
import posixpath
import re
import shlex
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from hvdctr.core.errors import HvdctrError
from hvdctr.images.build.recipe import Copy, Recipe, Step
from hvdctr.images.config import ImageConfig
from hvdctr.images.source import file_chunks
from hvdctr.remote.common.shell import exports

# Holds a step's script, the files that it copies and the host's network settings. It is gone before a layer is made.
WORK_FOLDER = "/.hvdctr-build"
COPIED = "copied"
VARIABLE_USE = re.compile(r"\\\$|\$\{(\w+)\}|\$([A-Za-z_]\w*)")
# Installing sshd makes host keys, which everyone who has the image would then share.
_REMOVE_HOST_KEYS = "rm -f /etc/ssh/ssh_host_*"


@dataclass(frozen=True)
class PlannedStep:
    title: str
    config: ImageConfig  # the image's, after this step
    script: str = ""  # empty for a step that only changes the config
    copied: Path | None = None
    takes: int = 0  # seconds, usually

    def key(self, below: str) -> str:
        """The cache key of the step's result. `below` identifies the image that it runs on."""
        digest = hashlib.sha256(repr((below, self.script, self.config.env)).encode())
        for path, member in self.copied_members():
            digest.update(repr((member.name, member.type, member.mode, member.linkname, member.size)).encode())
            for chunk in file_chunks(path) if member.isreg() else ():
                digest.update(chunk)
        return digest.hexdigest()

    def copied_members(self) -> Iterator[tuple[Path, tarfile.TarInfo]]:
        """What the step copies, each named as it is to be in the work folder."""
        describe = tarfile.TarFile(fileobj=io.BytesIO(), mode="w")
        pending = [(self.copied, COPIED)] if self.copied else []
        while pending:
            path, name = pending.pop()
            describe.inodes.clear()  # type: ignore[attr-defined]  # hard links are copied as files
            member = describe.gettarinfo(path, name)
            if member and (member.isreg() or member.isdir() or member.issym()):
                member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
                yield path, member
                if member.isdir():
                    pending += [(path / child, f"{name}/{child}") for child in sorted(os.listdir(path))]


def commands(step: Step) -> list[str]:
    """The shell commands of an apt or pip step."""
    if step.pip:
        variables = {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_ROOT_USER_ACTION": "ignore", **step.pip.env}
        words = [f"{name}={shlex.quote(value)}" for name, value in variables.items()]
        install = ["python3", "-m", "pip", "install", "--no-cache-dir", *step.pip.options, *step.pip.packages]
        return [" ".join([*words, shlex.join(install)])]
    return [
        "apt-get update",
        f"DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends {shlex.join(step.apt)}",
        "apt-get clean",
        "rm -rf /var/lib/apt/lists/*",
        _REMOVE_HOST_KEYS,
    ]


def plan(recipe: Recipe, config: ImageConfig) -> list[PlannedStep]:
    planned = []
    for step in recipe.file.steps:
        if step.env:
            config = config.model_copy(update={"env": config.env | _expanded(step.env, config.environment)})
            planned.append(PlannedStep(title(step), config))
        elif step.files:
            source = copy_source(recipe, step.files)
            planned.append(PlannedStep(title(step), config, _script(_copy_command(source, step.files), config), source))
        else:
            planned.append(PlannedStep(title(step), config, _script(step.run or "\n".join(commands(step)), config)))
    return [replace(each, takes=step.takes) for each, step in zip(planned, recipe.file.steps, strict=True)]


def title(step: Step) -> str:
    if step.files:
        words = ["copy", step.files.source, "to", step.files.target]
    elif step.pip:
        words = ["pip", *step.pip.packages]
    elif step.run:
        words = ["run", *step.run.split()]
    else:
        words = ["apt", *step.apt] if step.apt else ["env", *step.env]
    text = " ".join(words)
    return text if len(text) <= 70 else text[:67] + "..."


def copy_source(recipe: Recipe, files: Copy) -> Path:
    source = Path(os.path.realpath(recipe.path.parent / files.source))
    copying = f"{recipe.path} copies {files.source}"
    if not source.is_relative_to(recipe.path.parent.resolve()):
        raise HvdctrError(f"{copying}, which is outside its folder", "move it beside the recipe")
    if not source.exists():
        raise HvdctrError(f"{copying}, which does not exist", "paths start at the recipe's folder")
    return source


def _expanded(variables: dict[str, str], known: dict[str, str]) -> dict[str, str]:
    """As in a Dockerfile's ENV, $NAME and ${NAME} take the value from before this step, and \\$ is a dollar sign."""

    def value_of(use: re.Match[str]) -> str:
        return known.get(use[1] or use[2], "") if use[1] or use[2] else "$"

    return {name: VARIABLE_USE.sub(value_of, value) for name, value in variables.items()}


def _copy_command(source: Path, files: Copy) -> str:
    """As in a Dockerfile's COPY, a folder's content is copied, and a file goes into a target that is a folder."""
    copied, target = f"{WORK_FOLDER}/{COPIED}", shlex.quote(files.target)
    if source.is_dir():
        return f"mkdir -p {target}\nfind {copied} -mindepth 1 -maxdepth 1 -exec cp -RPp {{}} {target} ';'"
    name = shlex.quote("/" + posixpath.basename(files.source))
    parent = shlex.quote(posixpath.dirname(files.target))
    return f'mkdir -p {parent}\nto={target}\n[ ! -d "$to" ] || to="$to"{name}\nrm -f "$to"\ncp -p {copied} "$to"'


def _script(command: str, config: ImageConfig) -> str:
    workdir = shlex.quote(config.workdir or "/")
    return f"""\
set -e
umask 022
{exports({"HOME": "/root", **config.environment})}\
. {WORK_FOLDER}/host.sh
mkdir -p {workdir}
cd {workdir}
/bin/sh -ec {shlex.quote(command)} </dev/null
{_REMOVE_HOST_KEYS}
"""
