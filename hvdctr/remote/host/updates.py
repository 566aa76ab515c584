"""Making an image from another version that this node has, so that only the changes are sent.

The controller chooses among the `bases`, has the node `plan`, sends a parcel of what it wants, and has it `apply`.
"""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import List, NamedTuple, Optional, Tuple, Union

from ..common import folders
from ..common.containers import DOCKER_IMAGE
from ..common.errors import HvdctrError
from ..common.files import locked, write_file
from ..common.session import Session
from ..squashfs import listing
from ..squashfs.parcel import Parcel
from ..squashfs.patch import Contents, LayerPatch, TreePatch
from . import docker, images, stock
from .images import Form

_MOST_BASES = 8
_MOST_LAYERS = 48  # Docker's own limit is 125, and each layer slows the look-up of a file


class Applied(NamedTuple):
    root: Optional[str]  # what the runtime starts from
    problem: str = ""  # why there is none


class _Update:
    def __init__(self, base: str, new: listing.Listing, patch: Union[TreePatch, LayerPatch]) -> None:
        self.base, self.listing, self.patch = base, new, patch
        self.holding = contextlib.ExitStack()


def bases(session: Session, form: Form) -> List[str]:
    """The digests of the images that another could be made from, the last used first."""
    listed = {path.name.partition(".")[0] for path in images.listings().glob(listing.path_in(Path(), "*").name)}
    found = sorted(listed, key=images.last_used, reverse=True)
    if form.kind != DOCKER_IMAGE:
        return [each for each in found if images.tree_of(each).is_dir()][:_MOST_BASES]
    names = docker.names(images.DOCKER_REPOSITORY)
    found = [each for each in found if images.docker_name(form, each) in names]
    count = ("image", "inspect", "--format", "{{len .RootFS.Layers}}")
    layers = found and docker.docker(*count, *(images.docker_name(form, each) for each in found))
    return [each for each, depth in zip(found, (layers or "").split()) if int(depth) < _MOST_LAYERS][:_MOST_BASES]


def send_listing(session: Session, digest: str) -> None:
    session.send(None, listing.pack(listing.load(images.listings(), digest) or []))


def keep_listing(session: Session, digest: str) -> None:
    """Store the listing that is uploaded, which makes its image a base."""
    write_file(listing.path_in(images.listings(), digest), b"".join(session.upload()))


def plan(session: Session, form: Form, base: str, listing_digest: str) -> Optional[List[Tuple[str, str]]]:
    """Take the upload of the lines that differ. Returns the content id and path of each file that is wanted.

    None means that the base has gone, or that those lines do not make it the image that is meant.
    """
    differing = listing.unpack(b"".join(session.upload()))
    with contextlib.ExitStack() as holding:
        holding.enter_context(locked(images.use_lock(base), shared=True))
        old = listing.load(images.listings(), base) or []
        new = sorted(set(old).symmetric_difference(differing))
        if listing.digest(new) != listing_digest:
            return None
        patch = LayerPatch(old, new) if form.kind == DOCKER_IMAGE else TreePatch(images.tree_of(base), old, new)
        update = session.keep(_Update(base, new, patch))
        update.holding = session.cleanup.enter_context(holding.pop_all())
    return [(each.content, os.fsdecode(each.path)) for each in patch.wanted]


def apply(session: Session, form: Form, digest: str, parcel: str) -> Applied:
    """Carry out the last plan."""
    update = session.kept(_Update)
    patch = update.patch
    try:
        with update.holding, open(parcel, "rb", 1 << 20) as stream:
            contents = Parcel(stream).content
            if isinstance(patch, TreePatch):
                root = images.make_tree(digest, lambda folder: patch.apply(folder, contents, session.check))
            else:
                base = images.docker_name(form, update.base)
                root = images.make_in_docker(
                    form, digest, lambda name: _add(session, form, patch, contents, base, name)
                )
            stock.note_made_from(form, digest, update.base, patch.bytes)
    except (HvdctrError, FileNotFoundError, KeyError, ValueError) as error:  # the base is not what its listing says
        return Applied(None, " ".join([str(error), getattr(error, "detail", "")]).strip())
    listing.save(images.listings(), digest, update.listing)
    return Applied(root)


def _add(session: Session, form: Form, patch: LayerPatch, contents: Contents, base: str, name: str) -> None:
    cache = str(folders.cache())
    with tempfile.TemporaryFile(dir=cache) as spool, tempfile.TemporaryFile(dir=cache) as layer:
        if patch.reused:
            with docker.exported(base) as old:
                contents = patch.with_reused(old, spool, contents)
        layer.writelines(patch.tar(contents, form.owner))
        docker.add_layer(base, layer, name, session.check)
