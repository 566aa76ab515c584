"""What each pod is to run, from what the pods have found in themselves."""

from typing import List, NamedTuple, Optional, Sequence

from ..checks.findings import Checked
from ..job.rank_script import RankSetup
from ..job.runner import Start
from ..launchers import frameworks, starts
from ..launchers.choice import MPIRUN
from ..launchers.world import Member, Torchrun, World
from . import GIVEN
from .common import Settings, read_json


class Part(NamedTuple):
    setup: RankSetup
    start: Optional[Start]  # None under mpirun


def parts(
    launcher: str, workers: Sequence[Checked], addresses: Sequence[str], count: int, settings: Settings
) -> List[Part]:
    """For a run with so many ranks: the parts of the pods that have any. mpirun may put them on any pod."""
    is_whole, members = count == sum(settings.ranks), []
    first = 0
    for worker, address in zip(workers, addresses):
        ranks = range(first, min(first + (worker.ranks if is_whole else settings.slots), count))
        first = ranks.stop
        if ranks or launcher == MPIRUN:
            members.append(_member(worker, address, ranks))
    world = World(members)
    return [_part(launcher, world, index, workers[index], settings) for index in range(len(members))]


def _member(worker: Checked, address: str, ranks: range) -> Member:
    facts = worker.facts
    interface = next((each.interface for each in facts.addresses.listed if each.address.startswith(f"{address}/")), "")
    ports = [str(frameworks.PORTS[1] - at) for at in range(len(ranks))]  # a pod has its ports to itself
    return Member(address, interface, list(ranks), ports, [each.uuid or each.number for each in facts.gpus])


def _part(launcher: str, world: World, index: int, worker: Checked, settings: Settings) -> Part:
    if launcher == MPIRUN:
        return Part(frameworks.under_mpirun(world, index, worker.facts.uses), None)
    if launcher in frameworks.SETUPS:
        return Part(frameworks.SETUPS[launcher](world, index), starts.by_spawn(world, index))
    line, variables = Torchrun(*settings.torchrun), read_json(GIVEN / "env.json")
    start = starts.by_torchrun(world, index, line, variables, worker.facts.start_folder)
    return Part(frameworks.under_torchrun(world, index, line), start)
