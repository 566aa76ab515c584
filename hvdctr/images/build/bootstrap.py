"""A Debian base made from Debian's packages, which needs no image registry."""

import os
from pathlib import Path

from hvdctr.core import programs
from hvdctr.images.build.buildlog import BuildLog
from hvdctr.images.build.hostsettings import proxies
from hvdctr.images.build.worktree import workspace
from hvdctr.images.config import oci_architecture
from hvdctr.remote.common import folders
from hvdctr.remote.common.facts import find_program
from hvdctr.remote.common.files import locked

# Both tools copy resolv.conf and hostname from the host.
_TIDY = 'cd -- "$1" && : >etc/resolv.conf && : >etc/hostname && rm -rf var/cache/apt/archives/*.deb var/lib/apt/lists/*'
USUAL_SECONDS = 15
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def available_tool() -> str | None:
    if not os.path.exists(_KEYRING):
        return None
    if os.getuid() == 0:
        return next((name for name in ("mmdebstrap", "debootstrap") if find_program(name)), None)
    program = find_program("mmdebstrap")
    # Without root, mmdebstrap needs subordinate ids. Its helper fails if the user has none.
    usable = program and programs.run([program, "--unshare-helper", "/bin/true"], cwd=Path("/")).status == 0
    return "mmdebstrap" if usable else None


def base_tar(release: str, tool: str, log: BuildLog, fresh: bool) -> Path:
    path = folders.cache() / "bases" / f"debian-{release}-{oci_architecture()}.tar"
    with locked(path.with_suffix(".lock")):
        if fresh or not path.exists():
            partial = path.with_suffix(".partial")
            try:
                with log.stage(f"bootstrapping Debian {release} with {tool}", USUAL_SECONDS):
                    make = _mmdebstrap if tool == "mmdebstrap" else _debootstrap
                    make(release, partial, log)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        else:
            log.pace.skip(USUAL_SECONDS)
    return path


def _run(log: BuildLog, name: str, *arguments: str) -> None:
    env = {**os.environ, **proxies()}
    if os.getuid():
        env.pop("TMPDIR", None)  # the subordinate ids cannot enter a private one
    log.check(log.run([find_program(name) or name, *arguments], env), name)


def _mmdebstrap(release: str, output: Path, log: BuildLog) -> None:
    mode = "root" if os.getuid() == 0 else "unshare"
    options = ["--variant=minbase", "--format=tar", f"--mode={mode}", f"--keyring={_KEYRING}"]
    _run(log, "mmdebstrap", *options, f"--customize-hook={_TIDY}", release, str(output))


def _debootstrap(release: str, output: Path, log: BuildLog) -> None:
    with workspace() as tree:
        tree.chmod(0o755)
        # In a mount namespace of its own, nothing that an interrupted run had mounted is left under the tree.
        _run(log, "unshare", "--mount", find_program("debootstrap") or "", "--variant=minbase", release, str(tree))
        _run(log, "sh", "-c", _TIDY + " var/log/bootstrap.log", "sh", str(tree))
        _run(log, "tar", "--create", "--numeric-owner", "--xattrs", f"--file={output}", f"--directory={tree}", ".")
