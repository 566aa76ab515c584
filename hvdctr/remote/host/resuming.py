"""Bringing a job's own folder up to date between two attempts, with the results of its other hosts."""

import contextlib
import os
from pathlib import Path
from typing import List

from ..common.files import remove_tree
from ..common.session import Session
from . import results, transfer
from .jobfolder import JobFolder
from .results import Place
from .transfer import Entry


def lacking(session: Session, place: Place, entries: List[Entry], torn: List[Entry]) -> List[int]:
    """The indexes of the entries that are wanted. What the job has written here is never replaced.

    But first the `torn` files are deleted, if they are as the controller has seen them or as it gave them.
    """
    folder = JobFolder(Path(place.path))
    for entry in torn:
        found = transfer.describe(folder.path / entry.name)
        if found and not found.is_folder and found.stamp in (entry.stamp, folder.given.get(entry.name, entry).stamp):
            (folder.path / entry.name).unlink()

    def is_wanted(entry: Entry) -> bool:
        found, given = transfer.describe(folder.path / entry.name), folder.given.get(entry.name)
        if not found:
            return True
        return bool(given and not found.is_folder and found.stamp == given.stamp and given.digest != entry.digest)

    return [index for index, entry in enumerate(entries) if is_wanted(entry)]


def receive(session: Session, place: Place, entries: List[Entry]) -> None:
    """Take files, whose chunks are uploaded in order. They count as given to the job, and not as its results."""
    folder = JobFolder(Path(place.path))
    incoming = folder.path / "incoming"
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(remove_tree, incoming)
        afterwards.callback(folder.save)
        results.fill(session, str(incoming), entries)
        for entry in entries:
            path = folder.path / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(str(incoming / entry.name), str(path))
            for each in (Path(entry.name), *Path(entry.name).parents)[:-2]:  # less the last two: the part, and "."
                found = transfer.describe(folder.path / each, str(each))
                if found:
                    folder.given[found.name] = found if found.is_folder else found._replace(digest=entry.digest)
