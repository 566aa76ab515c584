"""A command that starts with torchrun. Each of its options is honoured, or refused by name."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from hvdctr.cluster.hosts import MOST_HOSTS, MOST_SLOTS, Host
from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.spec import JobSpec
from hvdctr.remote.launchers.world import Torchrun
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag, Parsed, whole_number

_MODULES = ("torch.distributed.run", "torch.distributed.launch")
_FOR_EACH_GPU = ("auto", "gpu")
_SWITCHES = "standalone module no-python run-path virtual-local-rank use-env help"
_OURS = "nnodes nproc-per-node node-rank master-addr master-port rdzv-backend rdzv-endpoint tee"
_PASSED_ON = (
    "rdzv-id rdzv-conf max-restarts monitor-interval start-method event-log-handler role numa-binding "
    "signals-to-handle shutdown-timeout exit-barrier-timeout"
)
_TO_FILES = "hvdctr tags each rank's output, and its --output-filename FOLDER writes that to files"
_REFUSED = {
    **dict.fromkeys(("log-dir", "redirects", "logs-specs", "log-line-prefix-template"), _TO_FILES),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters"), _TO_FILES),
    "local-ranks-filter": "name the job, and read one rank's output with `hvdctr logs --rank`",
    "local-addr": "choose the network with hvdctr's --network-interfaces",
    "run-path": "each rank is a new process",
    "virtual-local-rank": "have the script choose its GPU by LOCAL_RANK",
    "print-completion": "it starts no job",
    "help": "it starts no job",
}
_LETTERS = {"module": "-m", "redirects": "-r", "tee": "-t", "help": "-h"}
TABLE = [
    Flag(name, f"--{name} {_LETTERS.get(name, '')}", "" if name in _SWITCHES.split() else "VALUE", "")
    for name in dict.fromkeys([*f"{_SWITCHES} {_OURS} {_PASSED_ON}".split(), *_REFUSED])
]


class _Unsupported(UsageError):
    """What a torchrun that is left to itself could do."""


def _flag(spelling: str) -> Flag | None:
    """As argparse, which also takes the start of a name. torchrun has each with underscores too."""
    typed = spelling.rstrip("=").replace("_", "-")
    fitting = [flag for flag in TABLE if f"--{flag.key}" == typed]
    fitting = fitting or [flag for flag in TABLE if typed[2:] and f"--{flag.key}".startswith(typed)]
    if typed.startswith("--") and len(fitting) != 1:
        fix = "hvdctr's own options go before torchrun, and the script's after its name"
        raise UsageError(f"torchrun has no option {spelling.rstrip('=')}, as far as hvdctr knows", fix)
    return fitting[0] if fitting else None


def program_of(command: Sequence[str]) -> tuple[str, ...]:
    """The first words, if they run torchrun."""
    if os.path.basename(command[0]) == "torchrun":
        return tuple(command[:1])
    for at in (1, 2):  # perhaps after -u
        if "python" in os.path.basename(command[0]) and tuple(command[at : at + 2]) in [("-m", x) for x in _MODULES]:
            return tuple(command[: at + 2])
    return ()


def applied(job: JobSpec, hosts: Sequence[Host]) -> JobSpec:
    """The job whose command is a torchrun line. `hosts` are those that were named, if any were."""
    program = program_of(job.command)
    given = flags.parse(TABLE, job.command[len(program) :], _flag, getopt=True)
    try:
        return _applied(job, program, given, len(hosts))
    except _Unsupported as error:
        is_one_a_host = job.map_by == "ppr:1:node" or {each.slots for each in hosts} == {1} or job.ranks == 1
        needs_numbers = given.text("nnodes") not in (None, "1") and given.text("rdzv-backend") in (None, "static")
        if not is_one_a_host or job.launcher == "torchrun" or (needs_numbers and len(hosts) > 1):
            raise
        report.warn(f"{error.fact}, so that line runs as it is, once on each host", error.fix)
        return job


def _applied(job: JobSpec, program: Sequence[str], given: Parsed, host_count: int) -> JobSpec:
    _refuse_what_we_cannot_honour(given, is_old=program[-1] == _MODULES[1])
    if not given.command:
        raise UsageError("torchrun is given no script", "put it last, as in: torchrun train.py")
    hosts = 1 if given.switch("standalone") else given.last("nnodes", _host_count)
    if hosts == 1 and host_count > 1 and job.ranks in (None, host_count):
        option = "--standalone" if given.switch("standalone") else "--nnodes 1"
        raise _Unsupported(f"torchrun's {option} is for one host", "leave it out")
    per_host, per_gpu = given.last("nproc-per-node", _per_host), given.text("nproc-per-node") in _FOR_EACH_GPU
    if per_host and job.map_by.startswith("ppr:") and job.map_by not in ("ppr:1:node", f"ppr:{per_host}:node"):
        raise UsageError("both -N and torchrun's --nproc-per-node set the ranks on a host", "give one of them")
    if per_host or (per_gpu and job.map_by == "ppr:1:node"):
        job = replace(job, map_by=f"ppr:{per_host}:node" if per_host else JobSpec.map_by)
    if (per_host or per_gpu) and job.ranks in (hosts, host_count or 1):  # it counts torchruns, as on an mpirun line
        job = replace(job, ranks=None)
    passed_on = [f"--{key.replace('-', '_')}={given.text(key)}" for key in _PASSED_ON.split() if key in given]
    words = (*program[:-1], _MODULES[0]) if program[1:] else program
    own_python = not given.switch("no-python")
    line = Torchrun((*words, *passed_on), _ranks_command(given), hosts, _port(given), per_gpu, own_python)
    return replace(job, launcher="torchrun", chooses_launcher=False, torchrun=line, rank_by="slot")


def _refuse_what_we_cannot_honour(given: Parsed, is_old: bool) -> None:
    for key, instead in _REFUSED.items():
        if key in given and (key, given.text(key)) != ("redirects", "0"):
            raise _Unsupported(
                f"hvdctr cannot honour torchrun's {given.given[key][-1].name}", f"leave it out: {instead}"
            )
    if is_old and not given.switch("use-env"):
        fix = "have the script read the variable LOCAL_RANK, and add --use-env"
        raise _Unsupported("hvdctr cannot have torch.distributed.launch give each rank a --local-rank", fix)
    if given.text("rdzv-backend") not in (None, "static", "c10d"):
        raise _Unsupported(
            f"hvdctr cannot honour torchrun's --rdzv-backend {given.text('rdzv-backend')}", "leave it out"
        )
    if given.text("node-rank") not in (None, "0"):
        fix = "leave it out, and run the line only once: hvdctr starts a torchrun on each host, and numbers them"
        raise _Unsupported(f"torchrun's --node-rank is {given.text('node-rank')}", fix)


def _host_count(text: str) -> int:
    least, _, most = text.partition(":")
    if most not in ("", least):
        raise _Unsupported(f"hvdctr cannot honour a range for torchrun's --nnodes, {text}", "leave it out")
    return whole_number(least, MOST_HOSTS)


def _per_host(text: str) -> int | None:
    """None: one for each slot, and so for each GPU."""
    if text in ("cpu", "xpu"):
        raise _Unsupported(f"hvdctr cannot honour torchrun's --nproc-per-node {text}", "give a number")
    return None if text in _FOR_EACH_GPU else whole_number(text, MOST_SLOTS)


def _port(given: Parsed) -> int | None:
    """The port that the line names. Its address gives way to the one on the job's network."""
    address, port = given.text("master-addr"), given.number("master-port", 65535, least=0)
    if endpoint := given.last("rdzv-endpoint", _endpoint):
        address, port = endpoint
    if address and address not in ("localhost", "127.0.0.1"):
        report.note(
            f"torchrun's ranks meet on the job's first host, whether or not that is {report.printable(address)}"
        )
    return port or None


def _endpoint(text: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.*?)(?::([0-9]+))?", text, re.DOTALL)
    assert found
    return found[1], whole_number(found[2], 65535, least=0) if found[2] else None


def _ranks_command(given: Parsed) -> tuple[str, ...]:
    """As torchrun would make it."""
    if given.switch("no-python"):
        return given.command
    return ("python3", "-u", *(["-m"] if given.switch("module") else []), *given.command)
