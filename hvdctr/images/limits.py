"""The limits on what an image may hold. Each is far above any real image; docs/images.md lists them."""

from collections.abc import Iterator

from hvdctr.core.errors import HvdctrError

LAYERS = 256
ENTRIES = 5_000_000
METADATA_BYTES = 512 << 20  # all paths, link targets and extended attributes, which are held in memory
DOCUMENT_BYTES = 16 << 20  # a manifest, an index or a config
HEADER_BYTES = 1 << 20  # the extended header, or sparse map, of one entry
PATH_BYTES = 4095
NAME_BYTES = 255
# A layer may unpack to this allowance, plus this many times its stored size.
EXPANSION_ALLOWANCE = 16 << 30
EXPANSION_RATIO = 200
STREAM_BYTES = 1 << 40  # an archive from a pipe or from the Docker daemon, whose stored size is unknown


def unpacked_bytes(stored: int) -> int:
    return EXPANSION_ALLOWANCE + EXPANSION_RATIO * stored


def exceeded(what: str, limit: int, unit: str) -> HvdctrError:
    return HvdctrError(f"{what} is past the limit of {limit:,} {unit}", "check that this is the image you mean")


def bounded(chunks: Iterator[bytes], what: str, most: int) -> Iterator[bytes]:
    total = 0
    for chunk in chunks:
        total += len(chunk)
        if total > most:
            raise exceeded(what, most, "bytes")
        yield chunk


class Tally:
    """Counts the entries and metadata of several layers together, and enforces the limits on both."""

    def __init__(self) -> None:
        self._entries = self._bytes = 0

    def add(self, metadata_bytes: int) -> None:
        self._entries += 1
        self._bytes += metadata_bytes
        if self._entries > ENTRIES:
            raise exceeded("the image", ENTRIES, "entries")
        if self._bytes > METADATA_BYTES:
            raise exceeded("the image", METADATA_BYTES, "bytes of names and attributes")
