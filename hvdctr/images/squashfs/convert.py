"""From a source's layers to a squashfs file, or to a SIF file that holds one."""

import contextlib
import gc
import os
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images import apptainer, etcfiles, limits
from hvdctr.images.layers import layercache, segment
from hvdctr.images.layers.compress import COMPRESSORS, Compressor
from hvdctr.images.layers.layercache import LayerCache, blamed_on
from hvdctr.images.layers.merge import Tree
from hvdctr.images.layers.segment import DamagedSegment, Segment
from hvdctr.images.source import Layer, Source, layer_of, tar_of
from hvdctr.images.squashfs import sif_file, writer
from hvdctr.remote.common.files import atomic_file, require_space

_TYPICAL_RATIO = 3  # of a layer's tar stream to its compressed form


def convert(source: Source, output: Path, compression: str = "zstd", replace: bool = True) -> None:
    """Write the image. Without `replace`, a file that is there by the end raises FileExistsError."""
    if len(source.layers) > limits.LAYERS:
        raise limits.exceeded(f"the image, with {len(source.layers):,} layers,", limits.LAYERS, "layers")
    if sif_file.is_wanted(output):
        source = Source(source.info, (*source.layers, layer_of(apptainer.render(source.info), 0o755)), source.as_is)
    compressor = COMPRESSORS[compression]
    with contextlib.ExitStack() as opened:
        if gc.isenabled():  # it would search the many objects of indexes and trees again and again, and find no cycle
            gc.disable()
            opened.callback(gc.enable)
        cache = LayerCache(compressor, opened)
        for _ in range(len(source.layers) + 1):
            missing = cache.missing(source.layers)
            _check_space(missing, list(cache.segments.values()), output, compression)
            cache.fill(missing)
            try:
                return _assemble(source, cache, output, compressor, replace)
            except DamagedSegment as damage:
                report.warn("a cached layer was damaged; reading it again")
                cache.discard(damage.args[0])
    raise HvdctrError(f"files written to {layercache.folder()} do not read back", "check that disk")


def _check_space(missing: Sequence[Layer], cached: Sequence[Segment], output: Path, compression: str) -> None:
    packed = sum(layer.size if layer.compressed else layer.size // _TYPICAL_RATIO for layer in missing)
    packed *= _TYPICAL_RATIO if compression == "none" else 1
    image = (packed + sum(each.size for each in cached)) * (2 if sif_file.is_wanted(output) else 1)
    if output.parent.stat().st_dev == layercache.folder().stat().st_dev:
        require_space(output.parent, image + packed, "the image with its cached layers")
    else:
        require_space(output.parent, image, "the image")
        require_space(layercache.folder(), packed, "the layer cache")


def _assemble(source: Source, cache: LayerCache, output: Path, compressor: Compressor, replace: bool) -> None:
    segments = [cache.segments[layer.key] for layer in source.layers]
    tree = Tree()
    for layer, each in zip(source.layers, segments, strict=True):
        with blamed_on(layer.name):
            tree.apply(each.load_index(), each)
    with tempfile.TemporaryFile(dir=layercache.folder()) as scratch:
        if not source.as_is:
            with ThreadPoolExecutor(1) as pool, blamed_on("the image"):
                tar = tar_of(etcfiles.render(source.info))
                segment.pack(iter([tar]), scratch, compressor, pool, 1, len(tar), limits.Tally())
                segments.append(Segment(scratch))
                tree.make_directory(os.fsencode(source.info.config.workdir))
                tree.apply(segments[-1].load_index(), segments[-1])
        total = sum(each.size for each in set(segments))
        with (
            _squashfs_in(output, replace, source) as stream,
            report.progress(f"writing {output.name}", total) as advance,
        ):
            writer.write(tree.root, segments, stream, compressor, advance)


@contextlib.contextmanager
def _squashfs_in(output: Path, replace: bool, source: Source) -> Iterator[BinaryIO]:
    """A stream for the squashfs, which becomes the file or is put into it."""
    if not sif_file.is_wanted(output):
        with atomic_file(output, replace=replace) as stream:
            yield stream
        return
    with tempfile.TemporaryFile(dir=output.parent) as squashfs:
        yield squashfs
        with atomic_file(output, 0o777, replace) as stream:  # a SIF file can be run
            sif_file.write(squashfs, stream, source.info)
