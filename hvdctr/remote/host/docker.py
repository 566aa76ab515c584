"""The Docker commands that put images into this node's daemon, and take files out of them."""

import contextlib
import hashlib
import json
import os
import subprocess
import tarfile
import tempfile
from typing import Any, BinaryIO, Callable, Dict, Iterable, Iterator, List, Optional

from ..common.errors import HvdctrError
from ..common.facts import find_program
from ..squashfs import unpack
from ..squashfs.reader import Image


def docker(*arguments: str) -> Optional[str]:
    """The output of a docker command; None if it fails, or if there is no Docker."""
    program = find_program("docker")
    done = program and subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    return done.stdout.decode() if done and done.returncode == 0 else None


def inspect(name: str) -> Optional[Dict[str, Any]]:
    found = docker("image", "inspect", name)
    return json.loads(found)[0] if found else None


def names(*repositories: str) -> List[str]:
    listed = (docker("images", "--format", "{{.Repository}}:{{.Tag}}") or "").split()
    return [name for name in listed if name.partition(":")[0] in repositories]


def import_image(
    image: Image, name: str, check: Callable[[], None] = lambda: None, owner: Optional[int] = None
) -> None:
    _feed(["import", "-", name], unpack.to_tar(image, owner), check)


def add_layer(base: str, layer: BinaryIO, name: str, check: Callable[[], None] = lambda: None) -> None:
    """Make an image of `base` and one more layer. Docker does not read the layers that it has, so they are empty."""

    def chunks() -> Iterator[bytes]:
        layer.seek(0)
        return iter(lambda: layer.read(1 << 20), b"")

    below, digest = inspect(base), hashlib.sha256()
    if not below:
        raise HvdctrError(f"the Docker image {base} has gone", "try again")
    for chunk in chunks():
        digest.update(chunk)
    size, layers = layer.tell(), below["RootFS"]["Layers"]
    rootfs = {"type": "layers", "diff_ids": [*layers, f"sha256:{digest.hexdigest()}"]}
    config = {"architecture": below["Architecture"], "os": "linux", "config": below["Config"] or {}, "rootfs": rootfs}
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["empty.tar"] * len(layers) + ["layer.tar"]}]

    def member(path: str, size: int, content: Iterable[bytes]) -> Iterator[bytes]:
        header = tarfile.TarInfo(path)
        header.size = size
        yield header.tobuf(tarfile.PAX_FORMAT)
        yield from content
        yield unpack.tar_padding(size)

    def archive() -> Iterator[bytes]:
        texts = {"config.json": json.dumps(config).encode(), "manifest.json": json.dumps(manifest).encode()}
        for path, text in {**texts, "empty.tar": unpack.TAR_END}.items():
            yield from member(path, len(text), [text])
        yield from member("layer.tar", size, chunks())
        yield unpack.TAR_END

    _feed(["load", "--quiet"], archive(), check)


@contextlib.contextmanager
def exported(name: str) -> Iterator[tarfile.TarFile]:
    """An image's files, as a tar stream."""
    container = (docker("create", "--network=none", name, "never-run") or "").strip()
    command = [find_program("docker") or "docker", "export", container]
    try:
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, bufsize=1 << 20) as process:
            try:
                yield tarfile.open(fileobj=process.stdout, mode="r|", encoding="utf-8")  # noqa: SIM115
            except tarfile.TarError as error:
                raise HvdctrError(f"Docker could not read {name}: {error}", "try again") from None
            finally:
                process.kill()
    finally:
        docker("rm", "--force", container)


def _feed(arguments: List[str], pieces: Iterable[bytes], check: Callable[[], None]) -> None:
    with tempfile.TemporaryFile() as said:
        command = [find_program("docker") or "docker", *arguments]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=said, stderr=said, bufsize=1 << 20)
        assert process.stdin
        try:
            for count, piece in enumerate(pieces):
                process.stdin.write(piece)
                if count % 256 == 0:
                    check()
        except BrokenPipeError:
            pass
        except BaseException:
            process.kill()  # before its input ends, or it would take half an image for a whole one
            raise
        finally:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
            process.wait()
        if process.returncode:
            said.seek(0)
            raise HvdctrError(
                "Docker could not load the image",
                "see that its data folder has room (`docker system df`)",
                detail=os.fsdecode(said.read()).strip(),
            )
