"""Why a job failed: the first cause among all that its ranks said and did."""

import re
import signal
from typing import Collection, Optional

from ..common.errors import OUT_OF_PROCESSES, OUT_OF_PROCESSES_FIX, HvdctrError, out_of_processes
from . import tracebacks
from .dedup import FOLLOWING, TIMED_OUT
from .ranks import Rank, Ranks

_RECENT_SECONDS = 30.0  # an older traceback, of a rank that went on, was an error that it handled
_LAST_LINES = 5
STDIN_FIX = "pass --stdin, which connects your input to rank 0; the other ranks never get any"
_KNOWN = {
    r"BdbQuit|EOFError: EOF when reading a line": STDIN_FIX,
    r"Variable' object has no attribute 'ref'": "Horovod does not work with Keras 3: use TensorFlow 2.15 or older, or "
    "install tf_keras in the image and pass -x TF_USE_LEGACY_KERAS=1",
    r"Extension horovod\.\w+ has not been built|horovod\S*\.so: undefined symbol": "build Horovod again in the image, "
    "against its TensorFlow: HOROVOD_WITH_TENSORFLOW=1 pip install --no-cache-dir --force-reinstall horovod",
    r"ModuleNotFoundError": "add its package with --pip, or install it in the image or environment; or --mount its "
    "folder, and name that with -x PYTHONPATH=FOLDER",
    r"does not support recursive calls|attempt to run as root": "the command starts mpirun itself, on every rank: run "
    "it outside hvdctr, with its `mpirun` changed to `hvdctr launch --image IMAGE`",
    r"EADDRINUSE|Address already in use": "let the script take its port from MASTER_PORT; and if it starts processes "
    "itself, give each host one slot",
    r"coordinator_address should be defined": "pass --launcher jax",
    r"environment variable RANK expected|KeyError: '(LOCAL_RANK|RANK|WORLD_SIZE)'": "pass --launcher torch",
    r"KeyError: 'TF_CONFIG'": "pass --launcher tensorflow",
    r"doesn't have NCCL built in": "use an image for GPUs, or the backend gloo",
    r"torch\.(cuda\.)?OutOfMemoryError|RESOURCE_EXHAUSTED": "lower the batch size, and give each rank a GPU of its own",
    OUT_OF_PROCESSES: OUT_OF_PROCESSES_FIX,
    r"Horovod has not been initialized": "call hvd.init() before anything else of Horovod's",
    r"Mismatched (\w+ )*(tensor shapes|data types|operations)": "give that collective the same shape and type on every "
    "rank: a last, shorter batch is the usual cause",
    r"ResourceExhaustedError|CUDA_ERROR_OUT_OF_MEMORY": "lower the batch size, and let each rank see only the GPU "
    "hvd.local_rank()",
    r"CUDA driver version is insufficient": "have the host's NVIDIA driver upgraded, or use an older image",
    r"nccl\w+ failed|NCCL WARN": "see what `hvdctr doctor --deep` finds, or run again with -x NCCL_DEBUG=INFO; "
    "--tcp does without RDMA",
    r"ibv_\w+ failed|UCX +ERROR": "see what `ibstat` and `hvdctr doctor --deep` say; --tcp does without RDMA",
    r"No space left on device|Disk quota exceeded": "free some space on that host; /tmp and /dev/shm may be in memory",
    r"Read-only file system": "write to the working folder, ~ or a --mount; --writable lets a job change its image",
    r"Permission denied: '/(usr|opt|var|etc|root)/": "write to the working folder, ~ or a --mount; or pass --writable",
    r"FileNotFoundError|NotFoundError.*No such file": "see that this host has the file, and --mount its folder",
}
_MPI_INIT_FAILED = re.compile(
    rb"An error occurred in MPI_Init|MPI_INIT (has )?failed|processes are unable to reach each other"
    rb"|A requested component was not found|BTL is no longer available|No components were able to be opened"
    rb"|ORTE_ERROR_LOG.*show_help"  # Open MPI 4 with a newer PMIx loses some of its own words
)
_FIRST_TO_LEAVE_JAX = re.compile(rb"Id: Shutdown::.*\n.*\nThe first task at the barrier: (\d{1,9})\.")
_IF_JAX_WAS_SLOW = "; if the others were only slow, raise shutdown_timeout_seconds in jax.distributed.initialize"
_SIGNALS = {
    signal.SIGKILL: "see who sent it: a person, a scheduler, or a limit on memory (dmesg tells)",
    signal.SIGBUS: "see that /dev/shm has room, and that no mapped file was cut short",
    signal.SIGILL: "use an image that is built for this processor: TensorFlow needs AVX",
    signal.SIGSEGV: "run again with -x PYTHONFAULTHANDLER=1, to see where",
    signal.SIGTERM: "see who sent it: a person, or a scheduler's time limit",
}


def first_cause(ranks: Collection[Rank], outside: Optional[HvdctrError], now: float) -> Optional[HvdctrError]:
    """The error that began a job's failure. A lost host or a stall, `outside`, yields only to an exception.

    The order of the exits alone would mislead: a rank that raises shuts Horovod down first, and often exits last.
    """
    ended = sorted((rank for rank in ranks if rank.end), key=lambda rank: rank.end.at if rank.end else 0)
    unasked = [rank for rank in ended if rank.end and not rank.end.told]
    failed = [rank for rank in unasked if rank.end and rank.end.status and not FOLLOWING.search(rank.words)]
    raising = sorted((rank for rank in ranks if _was_raising(rank, now)), key=lambda rank: rank.raised_at or 0)
    if outside and set(failed).isdisjoint(raising):
        return outside
    if failed:
        # Of ranks that raise alike, it is the first whose traceback was shown.
        return _failure(next((rank for rank in raising if _same_error(rank, failed[0])), failed[0]))
    if raising:
        return _failure(raising[0])
    early = {int(number) for rank in ranks for number in _FIRST_TO_LEAVE_JAX.findall(rank.words)}
    finished = [rank for rank in ranks if rank.number in early]
    if any(FOLLOWING.search(rank.words) for rank in ranks):
        for rank in finished or [rank for rank in unasked if not FOLLOWING.search(rank.words)]:
            fact = f"rank {rank.number} finished while the others were still in a collective"
            fix = "give every rank the same number of steps: shards of unequal length are the usual cause"
            return HvdctrError(fact, fix + (_IF_JAX_WAS_SLOW if finished else ""), rank.host)
    silent = [rank for rank in ranks if not FOLLOWING.search(rank.words)]
    if silent and any(TIMED_OUT.search(rank.words) for rank in ranks):
        fix = (
            "see what it was doing; if it is only slow, raise the script's timeout, or Horovod's --gloo-timeout-seconds"
        )
        return HvdctrError(f"rank {silent[0].number} kept the others waiting until Gloo gave up", fix, silent[0].host)
    return None


def by_launchers_words(words: bytes, ranks: Ranks, status: int = 0) -> Optional[HvdctrError]:
    """The cause, from the launcher's output, where a rank was killed with the shell that reports its exit."""
    text, fix = words.decode(errors="replace"), _SIGNALS[signal.SIGKILL]
    found = re.search(r"process rank (\d+) with PID \d+ on node \S+ exited on\s+signal (\d+)", text)
    found = found or re.search(r"(?m)^rank (\d+) was killed by signal (\d+)", text)  # see launchers/spawn.py
    if found:
        return HvdctrError(f"rank {found[1]} was killed by signal {found[2]}", fix, ranks.host(int(found[1])))
    found = re.search(r"lost communication with a remote daemon.*Remote daemon:.* on node (\S+)", text, re.S)
    if found:
        return HvdctrError("Open MPI's daemon has died, or its connection has", fix, found[1])
    if re.search(OUT_OF_PROCESSES, text):
        return out_of_processes(text)
    unheard = [rank for rank in ranks.all.values() if not rank.end]
    if "but 1 process returned" in text and len(unheard) == 1 and status > 128:  # it does not always say which
        return HvdctrError(f"rank {unheard[0].number} was killed by signal {status - 128}", fix, unheard[0].host)
    return None


def mpi_failed_to_start(launchers_words: bytes, ranks: Collection[Rank]) -> bool:
    """Then the cause is in what the launcher has said, and a rank only tells that it was aborted."""
    return any(_MPI_INIT_FAILED.search(words) for words in (launchers_words, *(rank.words for rank in ranks)))


def error_of(rank: Rank) -> Optional[str]:
    """A failed rank's error, in words that fit any rank. None if it only followed another, or someone killed it."""
    assert rank.end
    was_killed = rank.end.status - 128 in (signal.SIGKILL, signal.SIGTERM) and not rank.end.memory
    if was_killed or FOLLOWING.search(rank.words):
        return None
    found, raised = _failure(rank), tracebacks.last(rank.words)
    last_words = raised.short if raised else found.detail.rpartition("\n")[2]
    return found.fact.replace(f"rank {rank.number}", "a rank", 1) + "\n" + last_words


def _was_raising(rank: Rank, now: float) -> bool:
    if rank.raised_at is None or FOLLOWING.search(rank.words) or (rank.end and rank.end.status == 0):
        return False
    killed = rank.end and not rank.end.told and rank.end.status > 128
    return not killed and (rank.end.at if rank.end else now) < rank.raised_at + _RECENT_SECONDS


def _same_error(one: Rank, other: Rank) -> bool:
    return tracebacks.last(one.words) == tracebacks.last(other.words)


def _failure(rank: Rank) -> HvdctrError:
    name, end = f"rank {rank.number}", rank.end
    before_going_on = rank.words[: len(rank.words) - len(rank.went_on)]
    raised = tracebacks.last(before_going_on) if _was_raising(rank, rank.raised_at or 0) else None
    handled = bool(end and not end.told and (end.status != 1 or rank.went_on.strip()))
    words = rank.went_on if raised and handled else rank.words
    lines = [line[:300] for line in words.decode(errors="replace").splitlines() if line.strip()]
    detail = raised.short if raised and not (handled and lines) else "\n".join(lines[-_LAST_LINES:])
    fix = next((fix for pattern, fix in _KNOWN.items() if re.search(pattern, detail)), None)
    if (raised and not handled) or not end:
        fact = f"{name} raised {raised.exception if raised else 'an exception'}"
        fix = fix or f"mend that error; all of it is above, tagged [{rank.number}]"
        return HvdctrError(fact, fix, rank.host, detail)
    if raised and lines:
        detail = f"{raised.short}\n...\n{detail}"
    number = end.status - 128
    if number == signal.SIGKILL and end.memory:
        fix = "use less memory (a smaller batch, shuffle buffer or cache), or fewer slots on this host"
        return HvdctrError(f"{name} was killed by the kernel, for lack of memory", fix, rank.host)
    fact = f"{name} exited with status {end.status}"
    if number in set(signal.Signals):
        killer = signal.Signals(number)
        fact, fix = f"{name} was killed by {killer.name}", fix or _SIGNALS.get(killer)
    return HvdctrError(fact, fix or f"see its output above, tagged [{rank.number}]", rank.host, detail)
