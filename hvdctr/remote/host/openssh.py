"""Lending this host's OpenSSH to an image that has none.

The programs are copied with their libraries, and run by the host's own loader, so the image's C library is no matter.
"""

import contextlib
import glob
import hashlib
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

from ..common import folders
from ..common.errors import HvdctrError
from ..common.facts import SYSTEM_PATH
from ..common.files import atomic_file, hold_folder, locked, write_file
from ..common.session import Holdings, Session

MOUNT_POINT = "/run/hvdctr-openssh"
_PACKAGES = {"sshd": "openssh-server", "ssh": "openssh-client"}
# From 9.8 on, sshd hands each login to further programs, whose paths are these settings.
_HELPERS = ("SshdSessionPath", "SshdAuthPath")
# Where root's sshd confines a login: /run/sshd, /var/empty, /var/empty/sshd or /usr/share/empty.sshd.
_EMPTY_FOLDER = re.compile(rb"\0(/(?:[\w.-]+/)+empty(?:[./]sshd)?)\0")


class LentSsh(NamedTuple):
    folder: str  # to be mounted at MOUNT_POINT
    empty_folder: Optional[str]  # what its sshd needs when root runs it, if that is not /run/sshd


def lend(session: Session, names: List[str]) -> LentSsh:
    """Copy the named programs, sshd or ssh, into a folder that a container can mount."""
    programs = {name: _find(name) for name in names}
    options: Dict[str, List[str]] = {"ssh": [], "sshd": []}
    empty = None
    if "sshd" in programs:
        helpers, options["sshd"] = _sshd_parts(programs["sshd"])
        programs.update(helpers)
        empty = _EMPTY_FOLDER.search(Path(programs["sshd"]).read_bytes())
    loader, libraries = _libraries(list(programs.values()))
    copies = {f"libexec/{name}": path for name, path in programs.items()}
    copies.update({f"lib/{name}": path for name, path in libraries.items()})
    scripts = {f"bin/{name}": _script(name, loader, options.get(name, [])) for name in programs}
    folder = _assemble(session, copies, scripts)
    return LentSsh(str(folder), os.fsdecode(empty.group(1)) if empty else None)


def _find(name: str) -> str:
    """The first real program of that name: sites often put a script of their own before it."""
    for folder in [*os.get_exec_path(), *SYSTEM_PATH.split(":")]:
        path = os.path.join(folder, name)
        with contextlib.suppress(OSError), open(path, "rb") as stream:
            if stream.read(4) == b"\x7fELF":
                return os.path.realpath(path)
    raise HvdctrError(
        f"the image has no {name}, and this host has none to lend it",
        f"have {_PACKAGES[name]} installed there, or add OpenSSH to the image: `hvdctr build ngc-tf2 --base IMAGE`",
    )


def _output(*argv: str) -> str:
    return os.fsdecode(subprocess.run(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout)


def _sshd_parts(sshd: str) -> Tuple[Dict[str, str], List[str]]:
    """The programs that sshd runs, and the options under which it runs our copies."""
    settings = dict(re.findall(r"(?m)^(\w+) (.+)$", _output(sshd, "-G", "-f", os.devnull)))
    settings = {key.lower(): value for key, value in settings.items()}
    helpers = {key: settings[key.lower()] for key in _HELPERS if key.lower() in settings}
    if not helpers:
        return {}, ["-r"]  # or it would run itself again for each login, without the loader
    options = [f"-o{key}={MOUNT_POINT}/bin/{os.path.basename(path)}" for key, path in helpers.items()]
    return {os.path.basename(path): path for path in helpers.values()}, options


def _libraries(programs: List[str]) -> Tuple[Optional[str], Dict[str, str]]:
    """The loader's name, unless the programs are static; and each library's path, by name."""
    ldd = shutil.which("ldd", path=SYSTEM_PATH)
    if not ldd:
        raise HvdctrError("the image has no OpenSSH, and without ldd this host cannot lend its own", "add it to either")
    listed = re.findall(r"(?m)^\s+(\S+)(?: => (/.*))? \(0x\w+\)$", _output(ldd, *programs))
    found = {os.path.basename(name): path or name for name, path in listed if path or name.startswith("/")}
    if "libc.so.6" in found:  # before 2.34, it loads these in order to read /etc/passwd
        for kind in ("files", "compat"):
            for path in glob.glob(f"{glob.escape(os.path.dirname(found['libc.so.6']))}/libnss_{kind}.so.2"):
                found[os.path.basename(path)] = path
    return next((os.path.basename(name) for name, _ in listed if name.startswith("/")), None), found


def _script(name: str, loader: Optional[str], options: List[str]) -> str:
    through = [f"{MOUNT_POINT}/lib/{loader}", "--library-path", f"{MOUNT_POINT}/lib"] if loader else []
    words = " ".join(map(shlex.quote, [*through, f"{MOUNT_POINT}/libexec/{name}", *options]))
    # The image's libraries, locales and OpenSSL settings are for other versions.
    return f'#!/bin/sh\nunset LD_PRELOAD\nLC_ALL=C OPENSSL_CONF=/dev/null exec {words} "$@"\n'


def _assemble(session: Session, copies: Dict[str, str], scripts: Dict[str, str]) -> Path:
    """A folder that all workers share for as long as the host's files stay the same."""
    versions = sorted((name, path, os.path.getsize(path), os.path.getmtime(path)) for name, path in copies.items())
    key = hashlib.sha256(ascii((versions, sorted(scripts.items()))).encode()).hexdigest()[:32]
    base = folders.run()
    folder = (folders.cache() if os.statvfs(str(base)).f_flag & os.ST_NOEXEC else base) / "openssh" / key
    with locked(folder.with_suffix(".lock")):
        for name in ("bin", "lib", "libexec", "empty"):
            (folder / name).mkdir(mode=0o755, parents=True, exist_ok=True)
        for name, path in copies.items():
            if not (folder / name).exists():
                with open(path, "rb") as original, atomic_file(folder / name, 0o755) as copy:
                    shutil.copyfileobj(original, copy)
        for name, text in scripts.items():
            if not (folder / name).exists():
                write_file(folder / name, text.encode(), 0o755)
    session.kept(Holdings).locks.append(hold_folder(folder))
    return folder
