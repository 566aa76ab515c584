"""Host lists that others wrote down: hostfiles, and Slurm's variables."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster import hosts
from hvdctr.cluster.hosts import Host
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.textfiles import read_text

_FORMS = "write one host a line, as `a slots=4`, `a:4` or just `a`"
_SLOT_KEYS = ("slots", "slot", "count", "cpu")  # Open MPI's spellings


def read(path: Path) -> list[Host]:
    """Read a hostfile: Open MPI's `a slots=4`, MPICH's `a:4`, or PBS's one line for each slot."""
    found = parse(read_text(path, "hostfile").split("\n"), str(path))
    if not found:
        raise UsageError(f"the hostfile {path} names no host", _FORMS)
    return found


def parse(lines: Sequence[str], origin: str) -> list[Host]:
    def listed() -> Iterator[Host]:
        for number, line in enumerate(lines, 1):
            try:
                yield from _line(line)
            except HvdctrError as error:
                raise UsageError(f"{origin}, line {number}: {error.fact}", error.fix) from None

    return hosts.merged(listed())


def _line(line: str) -> list[Host]:
    words = re.sub(r" ?([=:]) ?", r"\1", " ".join(line.partition("#")[0].split())).split()
    if not words:
        return []
    found = hosts.parse(words[0])
    settings: dict[str, str] = {}
    for word in words[1:]:
        key, _, value = f"slots={word}".partition("=") if word.isdigit() else word.partition("=")
        key = key.lower().replace("-", "_")
        key = "slots" if key in _SLOT_KEYS else key
        if key not in ("slots", "max_slots") or not re.fullmatch(r"0*[1-9][0-9]{0,8}", value):
            raise UsageError(f"{word!r} is not a number of slots, from 1 up", _FORMS)
        if key in settings or (key == "slots" and found[0].slots):
            raise UsageError("the slots are given twice", _FORMS)
        settings[key] = value
    slots = settings.get("slots") or settings.get("max_slots")
    return [replace(host, slots=host.slots or (int(slots) if slots else None)) for host in found]


def slurm_allocation(environment: Mapping[str, str]) -> list[Host]:
    """The allocation's nodes, if we are in one.

    A node gets a slot for each GPU, whatever the task count: batch scripts often ask for one task a node.
    """
    listed = environment.get("SLURM_JOB_NODELIST") or environment.get("SLURM_NODELIST")
    if not listed:
        return []
    nodes = hosts.parse(listed)
    if not environment.keys() & {"SLURM_NTASKS", "SLURM_NPROCS", "SLURM_NTASKS_PER_NODE"}:
        return nodes  # then Slurm's task count is only its count of processors
    text = environment.get("SLURM_TASKS_PER_NODE", "")
    runs = [re.fullmatch(r"([1-9][0-9]{0,3})(?:\(x([0-9]{1,4})\))?", each) for each in text.split(",")]
    tasks = (min(int(run[1]), hosts.MOST_SLOTS) for run in runs if run for _ in range(int(run[2] or 1)))
    counts = list(itertools.islice(tasks, len(nodes) + 1))
    if not all(runs) or len(counts) != len(nodes):  # as inside a step that has fewer nodes
        return nodes
    return [replace(node, slots_without_gpus=count) for node, count in zip(nodes, counts, strict=True)]
