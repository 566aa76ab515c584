"""What a stack says of its process: which frames are the user's, and whether it waits for something."""

import itertools
import re
from typing import Any, List, Sequence

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3[.\dt]*/|^<frozen |/hvdctr_workloads/(audit/|jax_exit)")
_GENERATED = re.compile(r"/__autograph_generated_|^<")
_TYPED = ("<string>", "<stdin>")
_STANDARD = r"/python3[.\dt]*/"
_HOROVOD = r"/horovod/(common|torch|tensorflow|_?keras|mxnet)/"  # its examples are in a folder of that name too
# These wake now and then while they wait, so that their frames change though nothing happens.
_POLLING = re.compile(
    rf"{_STANDARD}(threading|queue|selectors|subprocess|contextlib)\.py$|{_STANDARD}(multiprocessing|concurrent)/"
    r"|/torch/utils/data/(dataloader|_utils/worker)\.py$|/torch/multiprocessing/|/filelock/|/file_baton\.py$"
)
# Where a rank waits for others: in a collective, or for a graph, a backward pass or a GPU that has one under way.
_COLLECTIVE = re.compile(
    rf"{_HOROVOD}|/torch/(distributed|autograd|cuda|nn/parallel)/|/jax/(experimental/multihost|_src/(array|distributed))"
    r"|/tensorflow\w*/python/(eager/(execute|context)|client/session|ops/gen_collective_ops)\.py$"
)
_COLLECTIVE_CALL = re.compile(r"(?i)\b(all_?(reduce|gather)|barrier|bcast|synchronize|item|block_until_ready)\(")
_DEBUGGER = re.compile(rf"{_STANDARD}[bp]db\.py$")


def users(frames: Sequence[Any]) -> List[Any]:
    """The user's own frames. Those of `python -c` are, but not the code that a library has generated."""
    outside_packages = itertools.takewhile(lambda each: "-packages/" not in each.file, frames)
    in_files = [each for each in frames if not _LIBRARY.search(each.file) and not _GENERATED.search(each.file)]
    return in_files or [each for each in outside_packages if each.file in _TYPED]


def own(frames: Sequence[Any]) -> List[Any]:
    """Without the frames that a forked child has from its parent, or by which multiprocessing starts a helper."""
    starts = [
        at
        for at, each in enumerate(frames)
        if each.function in ("_bootstrap", "main") and "/multiprocessing/" in each.file
    ]
    return list(frames[starts[-1] + 1 if starts else 0 :])


def above_polling(frames: Sequence[Any]) -> List[Any]:
    """Without the innermost frames that only wait for a queue, a lock or another process."""
    kept = list(frames)
    if not any(re.search(f"{_STANDARD}asyncio/", each.file) for each in kept[-3:]):  # whose tasks are on no stack
        while kept and _POLLING.search(kept[-1].file):
            kept.pop()
    return kept


def is_polling(frames: Sequence[Any]) -> bool:
    return len(above_polling(frames)) < len(frames)


def is_joining(frames: Sequence[Any]) -> bool:
    """Whether it waits for other threads to finish."""
    return any(each.function in ("join", "_shutdown", "result") for each in frames[len(above_polling(frames)) :])


def is_in_horovod(frames: Sequence[Any]) -> bool:
    return any(re.search(_HOROVOD, each.file) for each in _innermost(frames))


def _innermost(frames: Sequence[Any]) -> Sequence[Any]:
    """One frame, or none. It is not that of a generated wrapper."""
    return ([each for each in frames if not _GENERATED.search(each.file)] or frames)[-1:]


def is_in_collective(frames: Sequence[Any]) -> bool:
    """As far as the innermost frame tells. One that calls native code directly is known by its source line."""
    return any(
        _COLLECTIVE.search(each.file) or _COLLECTIVE_CALL.search(getattr(each, "source", ""))
        for each in _innermost(frames)
    )


def is_in_debugger(frames: Sequence[Any]) -> bool:
    return any(_DEBUGGER.search(each.file) for each in frames)
