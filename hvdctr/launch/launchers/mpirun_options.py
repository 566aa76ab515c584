"""The options of mpirun's that are passed on to it as they are."""

from collections.abc import Sequence
from typing import NamedTuple

from hvdctr.core import report


class Option(NamedTuple):
    values: int = 0
    only_in: int | None = None  # the one major version of Open MPI that has it


_OF_BOTH = (
    "debug-daemons debug-daemons-file display-allocation display-devel-map display-map get-stack-traces "
    "leave-session-attached report-bindings report-child-jobs-separately report-state-on-timeout show-progress "
    "use-hwthread-cpus"
)
_OF_4 = "d debug-devel display-devel-allocation display-diffable-map output-proctable q quiet"
PASSED_ON = {  # by name, without dashes
    **dict.fromkeys(_OF_BOTH.split(), Option()),
    **dict.fromkeys(_OF_4.split(), Option(only_in=4)),
    **dict.fromkeys(("display-comm", "display-comm-finalize", "no-aggregate-help"), Option(only_in=5)),
    **dict.fromkeys(("display", "initial-errhandler", "memory-alloc-kinds", "pset", "spawn-timeout"), Option(1, 5)),
    **dict.fromkeys(("gpu-support", "stream-buffering"), Option(1, 5)),
    "timeout": Option(1),
}


def for_version(words: Sequence[str], major: int) -> tuple[str, ...]:
    """These options without those that this Open MPI lacks, each of which gets a warning."""
    kept, rest = [], list(words)
    while rest:
        option = PASSED_ON.get(rest[0].lstrip("-"), Option()) if rest[0].startswith("-") else Option()
        use, rest = rest[: 1 + option.values], rest[1 + option.values :]
        if option.only_in in (None, major):
            kept += use
        else:
            report.warn(f"{use[0]} is left out: it is Open MPI {option.only_in}'s, and the image has version {major}")
    return tuple(kept)
