"""The four files in /etc through which enroot and pyxis know an image's settings: writing them, and reading back.

Those files cannot hold every value (a newline, for one), so our /etc/rc also carries the whole record, in a comment.
"""

import contextlib
import json
import re
import shlex

from hvdctr.core.errors import HvdctrError
from hvdctr.images import apptainer
from hvdctr.images.config import ImageConfig, ImageInfo
from hvdctr.remote.common.shell import VARIABLE_NAME
from hvdctr.remote.squashfs.reader import Image

FORMAT = 1
_RECORD = "# hvdctr-image: "
_PROVENANCE = "# enroot-provenance: "


def render(info: ImageInfo) -> dict[str, str]:
    config = info.config
    volumes = [re.sub(r"[\s\\]", lambda mark: f"\\{ord(mark[0]):03o}", volume) for volume in config.volumes]
    return {
        "etc/environment": "".join(f"{name}={value}\n" for name, value in config.env.items() if "\n" not in value),
        "etc/fstab": "".join(f"${{ENROOT_ROOTFS}}{v} {v} none x-create=dir,bind,rw,nosuid,nodev\n" for v in volumes),
        "etc/rc": _rc(info),
        "etc/rc.local": "# /etc/rc reads this file before it starts the entrypoint. pyxis replaces it to skip that.\n",
    }


def _rc(info: ImageInfo) -> str:
    config = info.config
    record = json.dumps({"format": FORMAT, **info.model_dump()})
    workdir = shlex.quote(config.workdir or "/")
    return f"""\
{_PROVENANCE}{" ".join(info.source.split())}
{_RECORD}{record}

mkdir -p {workdir} 2>/dev/null
cd {workdir} || exit 1
unset OLDPWD
[ ! -s /etc/rc.local ] || . /etc/rc.local
{config.exec_lines}
"""


def recover(image: Image) -> ImageInfo:
    """The record of any squashfs image: ours, enroot's, Apptainer's, or a bare tree's."""
    info = _from_etc(image)
    config = info.config.model_copy(update={"architecture": info.config.architecture or image.architecture})
    return info.model_copy(update={"config": apptainer.with_variables(image, config)})


def _from_etc(image: Image) -> ImageInfo:
    rc = image.text("/etc/rc") or ""
    ours = re.search(f"^{_RECORD}(.*)$", rc, re.M)
    if ours:
        try:
            record = json.loads(ours[1])
        except RecursionError:
            raise ValueError("its record in /etc/rc is nested too deeply") from None
        if not isinstance(record, dict) or record.get("format") != FORMAT:
            raise HvdctrError(f"{image.path} was made by a newer hvdctr", "upgrade hvdctr")
        info = ImageInfo.model_validate(record)
        # `enroot export` keeps our /etc/rc in an image whose /etc/environment its owner may have edited.
        if image.text("/etc/environment") == render(info)["etc/environment"]:
            return info
        return info.model_copy(update={"config": info.config.model_copy(update={"env": _environment(image)})})
    source = re.search(f"^{_PROVENANCE}(.*)$", rc, re.M)
    workdir = re.search(r'^cd "(.*)" &&', rc, re.M)
    entrypoint, cmd = _commands(rc)
    config = ImageConfig(
        env=_environment(image),
        entrypoint=entrypoint,
        cmd=cmd,
        workdir=workdir[1] if workdir else "",
        volumes=tuple(re.findall(r"^\$\{ENROOT_ROOTFS\}(\S+) ", image.text("/etc/fstab") or "", re.M)),
    )
    return ImageInfo(source=source[1] if source else "", config=config)


def _environment(image: Image) -> dict[str, str]:
    found = {}
    for line in (image.text("/etc/environment") or "").split("\n"):
        name, equals, value = line.lstrip().partition("=")
        if equals and VARIABLE_NAME.fullmatch(name):
            quoted = re.fullmatch(r"""["'](.*)["']\s*""", value)  # enroot drops such quotes
            found[name] = quoted[1] if quoted else value
    return found


def _commands(rc: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The entrypoint and the default command, from the two exec lines of enroot's own /etc/rc."""
    lines = re.findall(r"^[ \t]+exec (.*)$", rc, re.M)
    if len(lines) == 2:
        with contextlib.suppress(ValueError):
            entrypoint, whole = shlex.split(lines[0])[:-1], shlex.split(lines[1])
            return tuple(entrypoint), tuple(whole[len(entrypoint) :])
    return (), ()
