"""Grouping ranks by their stacks, finding the odd ones, and putting that into words."""

import itertools
from typing import Any, Collection, Dict, Iterable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

from ...workloads.reports.wording import numbered
from ..inspection import places
from ..inspection.messages import Frame, Process, RankView, Views
from ..messages import printable

_MOST_HOSTS = 8
_LIBRARY_FRAMES = 2  # that a brief stack keeps of each run


class Group(NamedTuple):
    ranks: List[int]
    hosts: List[str]
    main: Process  # of the first rank: its first Python, or else its first process
    children: List[Process]  # the others that are in the user's code, or held up; one for each different stack

    @property
    def frames(self) -> Sequence[Frame]:
        return _frames(self.main)

    @property
    def is_stopped(self) -> bool:
        return any(each.state == "stopped" for each in (self.main, *self.children))

    @property
    def decisive(self) -> Process:
        """The process whose stack says what the rank is doing: a child, if the rank only waits for such."""
        stopped = [each for each in (self.main, *self.children) if each.state == "stopped"]
        return (stopped or (self.children if places.is_polling(self.frames) else []) or [self.main])[0]

    @property
    def place(self) -> Optional[Frame]:
        """The user's own innermost line, or else the nearest thing to that."""
        frames = places.own(_frames(self.decisive))
        found: List[Frame] = places.users(frames) or places.users(self.frames) or places.above_polling(frames) or frames
        return found[-1] if found else None

    @property
    def waits_for_others(self) -> bool:
        return not self.is_stopped and places.is_in_collective(_frames(self.decisive))

    @property
    def name(self) -> str:
        return named(self.ranks, self.hosts)


def named(ranks: Collection[int], hosts: Sequence[str]) -> str:
    """As in `ranks 0-3 on a, b`."""
    return f"{numbered(ranks)} on {', '.join(hosts[:_MOST_HOSTS])}" + (", …" if len(hosts) > _MOST_HOSTS else "")


def _frames(process: Process) -> Sequence[Frame]:
    return process.threads[0] if process.threads else ()


def _key(process: Process) -> Tuple[Any, ...]:
    calls = tuple(each[:3] for each in places.own(_frames(process)))
    return (calls or (("", 0, process.name),)), process.state == "stopped"


def of_rank(host: str, rank: RankView) -> Group:
    processes = list(rank.processes) or [Process(0, "?", "ended")]
    main = next((each for each in processes if each.threads or each.problem), processes[0])
    telling = (
        each
        for each in processes
        if each is not main and (each.state in ("stopped", "blocked") or places.users(places.own(_frames(each))))
    )
    return Group([rank.rank], [host], main, list({_key(each): each for each in telling}.values()))


def grouped(views: Views) -> List[Group]:
    """The odd ones first: those that are stopped, and then the smallest."""
    found: Dict[Any, Group] = {}
    ranks = [of_rank(host, rank) for host, view in views.by_host.items() for rank in view.ranks]
    for one in sorted(ranks, key=lambda each: each.ranks):
        group = found.setdefault((_key(one.main), frozenset(map(_key, one.children))), one)
        if group is not one:
            group.ranks.extend(one.ranks)
            group.hosts.extend(set(one.hosts) - set(group.hosts))
    return sorted(found.values(), key=lambda each: (not each.is_stopped, len(each.ranks), each.waits_for_others))


def suspects(groups: Sequence[Group]) -> List[Group]:
    """The groups that keep the others waiting, as far as stacks tell. There are none if all ranks are alike."""
    stopped = [each for each in groups if each.is_stopped]
    elsewhere = [each for each in groups if not each.waits_for_others]
    if stopped or 0 < len(elsewhere) < len(groups):
        return stopped or elsewhere
    return [each for each in groups if len(each.ranks) == len(groups[0].ranks)] if groups[1:] else []


def where(group: Group) -> str:
    """As in `at train.py:12, in main`."""
    place, process = group.place, group.decisive
    text = f"at {place.file}:{place.line}, in {place.function}" if place else f"in {process.name}"
    return printable(text + ("" if process is group.main else f", in its child process {process.pid}"))


def lines(views: Views, groups: Sequence[Group], brief: bool = False, all_threads: bool = False) -> List[str]:
    """The stacks, in the form of a traceback. `brief` leaves out most frames of libraries."""
    found = []
    for group in groups:
        found += [f"{group.name}{_state(group.main)}:", *_stack(group.main, group.frames, brief)]
        for number, thread in enumerate(group.main.threads[1:] if all_threads else [], 1):
            found += [f"  thread {number} of rank {group.ranks[0]}:", *_indented(_stack(group.main, thread, brief))]
        for child in group.children:
            stack = _stack(child, places.own(_frames(child)), brief)
            found += [f"  child process {child.pid} of rank {group.ranks[0]}{_state(child)}:", *_indented(stack)]
    for status in sorted(set(views.ended.values())):
        ranks = [int(rank) for rank, theirs in views.ended.items() if theirs == status]
        found.append(f"{numbered(ranks)}: exited with status {status}")
    found += [f"{host}: no answer" for host in views.silent]
    nccl = nccl_status(views)
    return list(map(printable, found + (["NCCL's status:", *_indented(nccl.splitlines())] if nccl else [])))


def nccl_status(views: Views) -> str:
    return "".join(view.nccl for view in views.by_host.values())


def _state(process: Process) -> str:
    return {"stopped": ", stopped by a signal", "blocked": ", blocked in the kernel"}.get(process.state, "")


def _indented(block: Iterable[str]) -> List[str]:
    return [f"  {each}" for each in block]


def _stack(process: Process, frames: Sequence[Frame], brief: bool) -> Iterator[str]:
    if not frames:
        yield f"  {process.name}: {process.problem or 'no Python code is running'}"
    users = places.users(frames)
    for is_users, each in itertools.groupby(frames, users.__contains__):
        run = list(each)
        if brief and not is_users and len(run) > _LIBRARY_FRAMES + 1:
            yield f"  … {len(run) - _LIBRARY_FRAMES} frames of libraries"
            run = run[-_LIBRARY_FRAMES:]
        for frame in run:
            yield f'  File "{frame.file}", line {frame.line}, in {frame.function}'
            yield from [f"    {frame.source}"] if frame.source else []
