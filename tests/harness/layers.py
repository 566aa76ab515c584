"""Making layers and images out of a few words."""

import gzip
import hashlib
import io
import json
import tarfile
from dataclasses import dataclass, field

import zstandard

from hvdctr.images.config import oci_architecture
from hvdctr.images.layers.compress import BLOCK_SIZE

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"
LAYER = "application/vnd.oci.image.layer.v1.tar"
PACKERS = {"gzip": lambda data: gzip.compress(data, 1, mtime=0), "zstd": zstandard.compress, "": bytes}


def entry(kind, path, data=b"", target="", mode=0o644, mtime=1_600_000_000, xattrs=None, **more):
    member = tarfile.TarInfo(path)
    member.type, member.size, member.linkname, member.mode, member.mtime = kind, len(data), target, mode, mtime
    member.pax_headers = {f"SCHILY.xattr.{name}": value for name, value in (xattrs or {}).items()}
    for name, value in more.items():
        setattr(member, name, value)
    return member, data


def file(path, data=None, **more):
    return entry(tarfile.REGTYPE, path, f"in {path}".encode(errors="surrogateescape") if data is None else data, **more)


def folder(path, mode=0o755, **more):
    return entry(tarfile.DIRTYPE, path, mode=mode, **more)


def symlink(path, target, **more):
    return entry(tarfile.SYMTYPE, path, target=target, **more)


def hardlink(path, target, **more):
    return entry(tarfile.LNKTYPE, path, target=target, **more)


def whiteout(path):
    parent, slash, name = path.rpartition("/")
    return file(f"{parent}{slash}.wh.{name}", b"")


def opaque(path):
    return file(f"{path}/.wh..wh..opq", b"")


def layer(*entries, form=tarfile.PAX_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=form) as tar:
        for member, data in entries:
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def random_layers(chance):
    def path(depth=3):
        return "/".join(chance.choices("abcd", k=chance.randint(1, depth)))

    def details():
        xattrs = {"user.k": str(chance.random())} if chance.random() < 0.2 else {}
        return {
            "mode": chance.choice((0o644, 0o755, 0o600, 0o4711)),
            "mtime": chance.randrange(10**9),
            "xattrs": xattrs,
        }

    def content():
        size = chance.choice((0, 10, 3000, 50_000, BLOCK_SIZE, BLOCK_SIZE + 5000))
        return chance.choice((chance.randbytes, bytes, lambda count: b"t" * count))(size)

    def file_path():
        return chance.choice(("", path(2) + "/")) + chance.choice("uvwxyz")

    def linked_file():
        name = file_path()
        return [file(name, content(), **details()), hardlink(file_path() + "h", name)]

    makers = [
        *[lambda: [file(file_path(), content(), **details())]] * 6,
        *[lambda: [folder(chance.choice((path, file_path))(), **details())]] * 3,
        lambda: [symlink(path(), chance.choice(("/", "../", "/e/", "../../f/")) + chance.choice("efg"))],
        lambda: [whiteout(path())],
        lambda: [whiteout(file_path())],
        lambda: [opaque(path(2))],
        linked_file,
    ]
    count = chance.randint(2, 5)
    return [
        layer(*(each for _ in range(chance.randint(3, 25)) for each in chance.choice(makers)())) for _ in range(count)
    ]


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@dataclass
class TestImage:
    """`layers` are tar streams. `packing` is one compression for all of them, or one for each."""

    __test__ = False

    layers: list
    config: dict = field(default_factory=dict)
    packing: str | list = "gzip"
    architecture: str = oci_architecture()
    diff_ids: list | None = None

    def __post_init__(self):
        self.blobs = {}
        diff_ids = [digest(each) for each in self.layers] if self.diff_ids is None else self.diff_ids
        document = {"architecture": self.architecture, "os": "linux", "config": self.config}
        self.configuration = json.dumps(document | {"rootfs": {"type": "layers", "diff_ids": diff_ids}}).encode()
        packings = [self.packing] * len(self.layers) if isinstance(self.packing, str) else self.packing
        self.manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            "config": self.add(self.configuration, "application/vnd.oci.image.config.v1+json"),
            "layers": [
                self.add(PACKERS[how](each), f"{LAYER}+{how}" if how else LAYER)
                for each, how in zip(self.layers, packings, strict=True)
            ],
        }

    def add(self, data, media_type):
        self.blobs[digest(data)] = data
        return {"mediaType": media_type, "digest": digest(data), "size": len(data)}

    def descriptor(self, **more):
        return self.add(json.dumps(self.manifest).encode(), self.manifest["mediaType"]) | more

    def oci_files(self, name="latest"):
        listed = self.descriptor(annotations={"org.opencontainers.image.ref.name": name})
        return oci_files([listed], self.blobs)

    def docker_files(self, *tags):
        """As `docker save` wrote them before Docker 25."""
        config = digest(self.configuration)[7:] + ".json"
        layers = {f"{digest(each)[7:]}/layer.tar": each for each in self.layers}
        listed = [f"{digest(each)[7:]}/layer.tar" for each in self.layers]
        manifest = [{"Config": config, "RepoTags": list(tags), "Layers": listed}]
        return {**layers, config: self.configuration, "manifest.json": json.dumps(manifest).encode()}

    def to_folder(self, path):
        return write_folder(path, self.oci_files())


def oci_files(descriptors, blobs):
    index = json.dumps({"schemaVersion": 2, "manifests": descriptors}).encode()
    files = {"blobs/" + name.replace(":", "/"): data for name, data in blobs.items()}
    return files | {"index.json": index, "oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}


def write_folder(path, files):
    for name, data in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(data)
    return path


def write_archive(path, files, *more):
    path.write_bytes(layer(*(file(name, data) for name, data in files.items()), *more))
    return path
