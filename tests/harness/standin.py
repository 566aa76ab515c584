"""Real images in a registry: the CPU image split into layers, as it is or rearranged like an NGC image."""

import hashlib
import itertools
import json
import re
import stat
import tarfile
import tempfile

from isal import igzip_threaded

from hvdctr.images.config import oci_architecture
from hvdctr.remote.squashfs.reader import Image
from tests.harness.layers import digest, file, folder, layer, symlink

DOCKER = "application/vnd.docker"
MPI = "/opt/hpcx/ompi"
NGC_LAYERS = 49
NGC_CONFIG = {
    "Env": [
        "PATH=/usr/local/mpi/bin:/usr/local/nvidia/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        f"LD_LIBRARY_PATH={MPI}/lib:/usr/local/cuda/compat/lib:/usr/local/nvidia/lib:/usr/local/nvidia/lib64",
        "BASH_ENV=/etc/bash.bashrc",
        "NVIDIA_VISIBLE_DEVICES=all",
        "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video",
        "NVIDIA_REQUIRE_CUDA=cuda>=9.0",
        "CUDA_VERSION=12.1.0.023",
        "OMPI_MCA_coll_hcoll_enable=0",
    ],
    "Entrypoint": ["/opt/nvidia/nvidia_entrypoint.sh"],
    "WorkingDir": "/workspace",
}
BANNER = "== TensorFlow (a stand-in) =="
_MPI_PROGRAM = re.compile(r"usr/bin/(mpirun|mpiexec|orted|orterun|ompi_info)(\.openmpi)?")
_MPI_LIBRARY = re.compile(r"usr/lib/[^/]+/(lib(mpi|mpi_cxx|open-rte|open-pal)\.so\.[\d.]+)")


def enroot_env(folder):
    """What lets enroot import from our registries, and start the stand-in."""
    paths = {f"ENROOT_{name}_PATH": f"{folder}/{name}" for name in ("DATA", "CACHE", "RUNTIME")}
    return paths | {"ENROOT_ALLOW_HTTP": "y", "NVIDIA_VISIBLE_DEVICES": "void", "ENROOT_LOGIN_SHELL": "n"}


def push_layer(registry, repository, write):
    """Pushes what `write` puts into a stream, gzipped. Returns the layer's descriptor and diff id."""

    class Hashing:
        def __init__(self, stream):
            self.stream, self.digest, self.flush = stream, hashlib.sha256(), stream.flush

        def write(self, data):
            self.digest.update(data)
            return self.stream.write(data)

    with tempfile.TemporaryFile() as stream:
        packed = Hashing(stream)
        with igzip_threaded.open(packed, "wb", compresslevel=1) as compressor:
            plain = Hashing(compressor)
            write(plain)
        size, name = stream.tell(), "sha256:" + packed.digest.hexdigest()
        stream.seek(0)
        registry.push_blob(repository, name, iter(lambda: stream.read(1 << 20), b""))
    descriptor = {"mediaType": f"{DOCKER}.image.rootfs.diff.tar.gzip", "digest": name, "size": size}
    return descriptor, "sha256:" + plain.digest.hexdigest()


def push_image(registry, repository, tag, layers, settings):
    """In Docker's format and with a history, without which Debian's registry fails enroot's first request."""
    document = {"architecture": oci_architecture(), "os": "linux", "config": settings}
    document |= {"history": [{"created_by": "test"} for _ in layers]}
    raw = json.dumps(document | {"rootfs": {"type": "layers", "diff_ids": [each for _, each in layers]}}).encode()
    registry.push_blob(repository, digest(raw), raw)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{DOCKER}.distribution.manifest.v2+json",
        "config": {"mediaType": f"{DOCKER}.container.image.v1+json", "digest": digest(raw), "size": len(raw)},
        "layers": [descriptor for descriptor, _ in layers],
    }
    return registry.push_manifest(repository, tag, manifest)


def push_ngc_stand_in(registry, cpu_image, *tags):
    """49 layers behind a manifest list, no ssh of any kind, Open MPI found only through ENV, and a banner."""
    repository = "nvidia/tensorflow"
    with Image(str(cpu_image)) as image:
        entries = list(_rearranged(image))
        cuts = [len(entries) * index // (NGC_LAYERS - 1) for index in range(NGC_LAYERS)]
        layers = [
            push_layer(registry, repository, lambda stream, part=entries[a:b]: _write(image, part, stream))
            for a, b in itertools.pairwise(cuts)
        ]
    entrypoint = f'#!/bin/bash\necho "{BANNER}"\n[ $# -gt 0 ] || set -- /bin/bash\nexec "$@"\n'.encode()
    top = layer(
        symlink("usr/local/mpi", MPI),
        folder("workspace", 0o777),
        file("opt/nvidia/nvidia_entrypoint.sh", entrypoint, mode=0o755),
    )
    layers.append(push_layer(registry, repository, lambda stream: stream.write(top)))
    listed = push_image(registry, repository, None, layers, NGC_CONFIG)
    listed["platform"] = {"os": "linux", "architecture": oci_architecture()}
    for tag in tags:
        index = {"schemaVersion": 2, "mediaType": f"{DOCKER}.distribution.manifest.list.v2+json", "manifests": [listed]}
        registry.push_manifest(repository, tag, index)


def _rearranged(image):
    """Each entry as its tar header, its new content if it has one, and its inode."""
    ssh = set()
    for package in ("client", "server", "sftp-server"):
        listed = image.text(f"/var/lib/dpkg/info/openssh-{package}.list").splitlines()
        ssh |= {name[1:] for name in listed if (node := image.find(name)) and not stat.S_ISDIR(node.mode)}
    for raw, node in image.walk():
        path, target, data = raw.decode(), node.target.decode(), None
        if (
            path in ssh
            or path.startswith(("etc/ssh/", "var/lib/dpkg/info/openssh-", "var/lib/ucf/cache/"))
            or path == "etc/rc"
        ):
            continue
        if path == "var/lib/dpkg/status":
            stanzas = image.text(path).split("\n\n")
            kept = (re.sub(r"openssh-client \| ssh-client", "dash", each) for each in stanzas)
            data = "\n\n".join(each for each in kept if not each.startswith("Package: openssh-")).encode()
        elif path in ("var/lib/dpkg/statoverride", "var/lib/ucf/registry", "var/lib/ucf/hashfile"):
            data = b""
        elif _MPI_PROGRAM.fullmatch(path):
            path, target = path.replace("usr", MPI[1:], 1), target and "orterun"
        elif library := _MPI_LIBRARY.fullmatch(path):
            path = f"{MPI[1:]}/lib/{library[1]}"
        member = tarfile.TarInfo(path)
        member.type = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}.get(
            stat.S_IFMT(node.mode), tarfile.REGTYPE
        )
        member.mode, member.mtime, member.linkname = stat.S_IMODE(node.mode), node.mtime, target
        member.size = (node.size if data is None else len(data)) if member.isreg() else 0
        yield member, data, node


def _write(image, entries, stream):
    for member, data, node in entries:
        stream.write(member.tobuf())
        for block in [data] if data is not None else image.content(node) if member.isreg() else []:
            stream.write(block)
        stream.write(bytes(-member.size % 512))
    stream.write(bytes(1024))
