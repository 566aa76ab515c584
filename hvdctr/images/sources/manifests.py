"""OCI and Docker manifests, indexes and configurations, wherever they are stored."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, field_validator

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.images import limits
from hvdctr.images.config import ImageConfig, ImageInfo, oci_architecture
from hvdctr.images.source import Layer, Source
from hvdctr.images.sources.reference import DIGEST

MEDIA_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_SCHEMA_1 = "application/vnd.docker.distribution.manifest.v1+"
_CONFIG_TYPES = (
    "application/vnd.oci.image.config.v1+json",
    "application/vnd.docker.container.image.v1+json",
    *("application/octet-stream", "application/json", "text/html", ""),  # mislabelled by old tools; Docker takes them
)
_DEEPEST_INDEX = 4
REMAKE = "make or fetch the image again with a current tool"


def if_digest(text: str) -> str | None:
    return text if DIGEST.fullmatch(text) else None


def _digest(text: str) -> str:
    if not DIGEST.fullmatch(text):  # digests become file names and parts of URLs
        raise ValueError("not a SHA-256 or SHA-512 digest")
    return text


Digest = Annotated[str, AfterValidator(_digest)]


@dataclass(frozen=True)
class Platform:
    os: str
    architecture: str
    variant: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Platform":
        parts = text.strip().lower().split("/")
        parts = parts if len(parts) > 1 else ["linux", *parts]
        if len(parts) > 3 or not all(parts):
            raise UsageError(f"{text!r} is not a platform", "write it as linux/amd64 or linux/arm64")
        return cls(parts[0], oci_architecture(parts[1]), *parts[2:])

    def fits(self, offered: "Platform") -> bool:
        variant = offered.variant or {"arm64": "v8", "amd64": "v1"}.get(offered.architecture)
        return (self.os, self.architecture) == (offered.os, offered.architecture) and self.variant in (None, variant)

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))


class Descriptor(BaseModel):
    media_type: str = Field("", alias="mediaType")
    digest: Digest
    size: int = Field(ge=0)
    urls: list[str] | None = None
    platform: Platform | None = None
    annotations: dict[str, str] | None = None


class Document(BaseModel):
    """A manifest, or an index of manifests."""

    schema_version: int = Field(2, alias="schemaVersion")
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: list[Descriptor] | None = None

    @field_validator("manifests", mode="before")
    @classmethod
    def _images_only(cls, listed: Any) -> Any:
        """An index may also list other things, such as signatures, which must not cause an error (image-index.md)."""
        return [each for each in listed if not _is_no_image(each)] if isinstance(listed, list) else listed


def _is_no_image(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False  # and is refused as malformed
    known = str(entry.get("mediaType") or MEDIA_TYPES[0]).startswith((*MEDIA_TYPES, _SCHEMA_1))
    return not known or (entry.get("artifactType") or "") not in _CONFIG_TYPES


class _RootFs(BaseModel):
    type: Literal["layers"] = "layers"  # config.md requires an error for any other
    diff_ids: list[Digest] | None = None


class Configuration(BaseModel):
    os: str = ""
    architecture: str = ""
    variant: str | None = None
    config: dict[str, Any] | None = None
    rootfs: _RootFs = _RootFs()

    def info(self, source: str, digest: str, wanted: Platform | None) -> ImageInfo:
        """Check that the image is for the wanted platform, and return its record."""
        actual = Platform(self.os or "linux", self.architecture or oci_architecture(), self.variant)
        if actual.os != "linux" or (wanted and not Platform(wanted.os, wanted.architecture).fits(actual)):
            raise HvdctrError(f"{source} is for {actual}, not {wanted or 'Linux'}", "choose another image or platform")
        if not wanted and actual.architecture != oci_architecture():
            report.warn(f"{source} is for {actual}, and will not run on this machine")
        try:
            return ImageInfo(source=source, digest=digest, config=ImageConfig.from_oci(self.config, self.architecture))
        except ValueError:
            raise HvdctrError(f"the configuration of {source} is malformed", REMAKE) from None

    def diff_ids(self, layer_count: int) -> list[str]:
        found = self.rootfs.diff_ids or []
        if len(found) != layer_count:
            raise HvdctrError(f"the image has {layer_count} layers, but its configuration lists {len(found)}", REMAKE)
        return found


Model = TypeVar("Model", bound=BaseModel)


def decode(model: type[Model], raw: bytes, what: str) -> Model:
    try:
        return model.model_validate_json(raw)
    except ValidationError as error:
        mistake = error.errors()[0]
        place = ".".join(map(str, mistake["loc"]))
        raise HvdctrError(f"{what} is malformed: {place + ': ' if place else ''}{mistake['msg']}", REMAKE) from None


def digest_of(raw: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, raw).hexdigest()}"


def whole(chunks: Iterator[bytes], what: str, digest: str | None = None) -> bytes:
    """Read a small document into memory, and verify its digest if that is known."""
    raw = b"".join(limits.bounded(chunks, what, limits.DOCUMENT_BYTES))
    if digest and (found := digest_of(raw, digest.partition(":")[0])) != digest:
        raise HvdctrError(f"{what} has the digest {found}, not {digest}", "try again; it may be damaged at its source")
    return raw


def load(model: type[Model], chunks: Iterator[bytes], what: str, digest: str | None = None) -> Model:
    return decode(model, whole(chunks, what, digest), what)


Reader = Callable[[Descriptor], Iterator[bytes]]


def resolve(name: str, raw: bytes, manifest: Reader, blob: Reader, wanted: Platform | None) -> Source:
    """Follow a manifest, or an index of them, down to one image."""
    document = decode(Document, raw, f"the manifest of {name}")
    for _ in range(_DEEPEST_INDEX):
        if document.manifests is None:
            break
        chosen = choose_platform(name, document.manifests, wanted)
        raw = whole(manifest(chosen), f"the manifest of {name}", chosen.digest)
        document = decode(Document, raw, f"the manifest of {name}")
    if document.schema_version == 1:
        raise HvdctrError(f"{name} has a manifest of the retired schema 1", "pull and push it again with Docker")
    layers = document.layers or []
    strange = [each.media_type for each in layers if "tar" not in each.media_type or "encrypted" in each.media_type]
    if document.config and document.config.media_type not in _CONFIG_TYPES:  # a Helm chart, say
        strange.insert(0, document.config.media_type)
    if document.config is None or any(strange):
        held = f": it holds {strange[0]}" if strange else ""
        raise HvdctrError(f"{name} is not a plain container image{held}", "check the name and the tag")
    configuration = load(Configuration, blob(document.config), f"the configuration of {name}", document.config.digest)
    configuration.diff_ids(len(layers))
    return Source(configuration.info(name, digest_of(raw), wanted), tuple(_layer(each, blob) for each in layers))


def _layer(stated: Descriptor, blob: Reader) -> Layer:
    # Its digest covers every byte of it, so it is not hashed a second time, inflated, for its diff id.
    compressed = not stated.media_type.endswith("tar")
    return Layer(stated.digest, stated.size, partial(blob, stated), stated.digest, compressed=compressed)


def choose_platform(name: str, offered: Sequence[Descriptor], wanted: Platform | None) -> Descriptor:
    wanted = wanted or Platform("linux", oci_architecture())
    fitting = [each for each in offered if each.platform and wanted.fits(each.platform)]
    fitting.sort(key=lambda each: (each.platform and each.platform.variant) or "")  # the baseline runs everywhere
    if usable := fitting or [each for each in offered if each.platform is None]:
        return usable[0]
    platforms = [str(each.platform) for each in offered if each.platform and each.platform.os != "unknown"]
    fix = f"choose one with --platform: {', '.join(platforms)}" if platforms else "check the name and the tag"
    raise HvdctrError(f"{name} has no image for {wanted}", fix)
