"""What becomes of each option of mpirun's (Open MPI 4 and 5) that is not in launch's own table.

It is another name for one of ours, is rewritten into ours, is passed on, has no effect here, or is refused by name.
Like mpirun, we take each with one dash or with two.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.launch.launchers.mpirun_options import PASSED_ON
from hvdctr.settings import flags
from hvdctr.settings.flags import Flag, Parsed
from hvdctr.settings.launch_flags import FLAGS

_OURS = {flag.key: flag for flag in FLAGS}
_OTHER_NAMES = {  # by the key of ours
    "np": "c n np",
    "hosts": "H host hosts",
    "hostfile": "default-hostfile f hostfile machinefile",
    "workdir": "wd wdir",
    "env": "x set-env",
    "npernode": "N npernode ppn",
    "cpus-per-proc": "cpus-per-proc cpus-per-rank",
    "mca": "mca gmca omca gomca pmixmca prtemca",
    "map-by": "map-by mapby",
    "rank-by": "rank-by rankby",
    "bind-to": "bind-to bindto",
    "output-filename": "output-directory",
    "verbose": "verbose",
    "version": "V version",
    "help": "h help",
    "always": "do-not-resolve disable-recovery fwd-mpirun-port hetero-nodes no-app-prefix noprefix novm use-regexp",
}
_KEYS = {name: key for key, names in _OTHER_NAMES.items() for name in names.split()}
_REWRITTEN = {  # {} is the option's value
    "pernode": "--npernode=1",
    "npersocket": "--map-by=ppr:{}:socket",
    "ppr": "--map-by=ppr:{}",
    **{f"by{each}": f"--map-by={each}" for each in ("core", "node", "slot")},
    **{f"bind-to-{each}": f"--bind-to={each}" for each in ("core", "socket")},
    "do-not-launch": "--dry-run",
}
_WITHOUT_EFFECT = {  # each has a value, which is about the hosts' own Open MPI
    "prefix": "every worker runs the image's Open MPI",
    "app-pmix-prefix": "every worker runs the image's Open MPI",
    "launch-agent": "hvdctr starts the daemons itself",
    "tmpdir": "Open MPI's files go to a private folder in each worker",
}
_FIXES = {
    "am amca tune": "give each of its parameters as -mca NAME VALUE, and each variable as -x NAME=VALUE",
    "app": "put the command on the line; docs/command-lines.md shows how to run several programs",
    "arch nolocal": "name just the hosts that are to run ranks, with -H",
    "cartofile cf rankfile rf": "order the hosts with -H, and use --map-by and --bind-to",
    "continuous enable-recovery with-ft": "for a job that outlives a failure, use --max-restarts or --min-np",
    "cpu-list cpu-set": "put `taskset -c LIST` before your command",
    "crdebug debug debugger stop-in-app stop-in-init stop-on-exec tv xterm": (
        "put a debugger that needs no terminal before your command, as in `gdb -batch -ex run -ex bt --args`"
    ),
    "display-topo": "run lstopo as the command, or use --display-map",
    "dvm hnp ompi-server report-events report-pid report-uri": "each job has its own mpirun; follow it with --name",
    "enable-instant-on-support file forward-signals max-vm-size personality rtos runtime-options soft sstore-load": (
        "leave it out, or hand it to mpirun unchecked with --mpi-args"
    ),
    "append-env fwd-environment genv prepend-env": "name each variable, as in -x NAME or -x NAME=VALUE",
    "index-argv-by-rank": "read the rank from the variable OMPI_COMM_WORLD_RANK",
    "merge-stderr-to-stdout": "add 2>&1 to the line",
    "output parsable parseable xml xml-file": "use --output-filename, --timestamp-output, or --dry-run --json",
    "path": "give the program's whole path, or -x PATH=FOLDERS",
    "preload-binary preload-files s": "copy the current folder to the hosts with --image and --sync",
    "set-cwd-to-session-dir": "use --workdir /tmp",
    "stdin": "write --stdin, with no value: input always goes to rank 0",
    "unset-env": "put `env -u NAME` before your command",
}
_REFUSED = {name: fix for names, fix in _FIXES.items() for name in names.split()}
_PLACES = ("board", "core", "hwthread", "l1cache", "l2cache", "l3cache", "numa", "package", "socket")
_MODIFIERS = (
    *("corecpus", "display", "file", "fill", "hwtcpus", "if-supported", "inherit", "limit", "no-overload", "noinherit"),
    *("nolocal", "nooversubscribe", "ordered", "overload-allowed", "oversubscribe", "pe", "pe-list", "report", "span"),
)
_SEVERAL_PROGRAMS = (
    "choose by rank, as in: sh -c 'if [ $OMPI_COMM_WORLD_RANK = 0 ]; then exec python a.py; else exec python b.py; fi'"
)


def parse(words: Sequence[str]) -> Parsed:
    """Read a `launch` line, or one of mpirun's or horovodrun's."""
    given = flags.parse(FLAGS, words, flag)
    if "stdin" in given and given.command[:1] in (("0",), ("none",)):  # mpirun's has a value
        uses = {key: each for key, each in given.given.items() if key != "stdin" or given.command[0] == "0"}
        return parse(given.command[1:]).over(Parsed(uses, ()), FLAGS)
    check_stdin(given)
    if given.command and [use.name for use in given.given.get("version", [])] == ["-v"]:  # mpirun's -v
        renamed = {"verbose" if key == "version" else key: uses for key, uses in given.given.items()}
        return replace(given, given=renamed)
    return given


def check_stdin(given: Parsed) -> None:
    if "stdin" in given and given.command and re.fullmatch(r"\d+|all|none", given.command[0]):
        raise UsageError(f"mpirun's --stdin {given.command[0]} cannot be used here", _REFUSED["stdin"])


def flag(spelling: str) -> Flag | None:
    """The flag that one of mpirun's spellings stands for. One that is refused raises its error."""
    spelling, name = spelling.rstrip("="), spelling.strip("-=")
    if name in _KEYS:
        return _OURS[_KEYS[name]]
    if template := _REWRITTEN.get(name):
        return Flag.standing_for(template.count("{}"), lambda *value: [template.format(*value)])
    if name in PASSED_ON:
        passed = f"-{name}" if len(name) == 1 else f"--{name}"
        return Flag.standing_for(PASSED_ON[name].values, lambda *each: [f"--mpi-args={shlex.join([passed, *each])}"])
    if name in _WITHOUT_EFFECT:
        return Flag.standing_for(1, lambda _: _warned(f"{spelling} has no effect: {_WITHOUT_EFFECT[name]}"))
    if name in _REFUSED:
        raise UsageError(f"mpirun's {spelling} cannot be used here", _REFUSED[name])
    return None


def _warned(fact: str) -> list[str]:
    report.warn(fact)
    return []


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Split the words of --mpi-args into the options that we must read ourselves, and those for mpirun."""
    ours: list[str] = []
    theirs: list[str] = []
    rest = list(words)
    while rest:
        spelling, equals, _ = rest[0].partition("=")
        name = spelling.lstrip("-") if spelling.startswith("-") else ""
        own = next((each for each in FLAGS if spelling in each.words and each.key in ("always", "oversubscribe")), None)
        is_ours = (
            own
            or (name in _REWRITTEN and name != "do-not-launch")
            or _KEYS.get(name) not in (None, "verbose", "version", "help")
        )
        found = own or (flag(spelling) if is_ours else None)
        count = 1 + max(len(found.values.split()) - bool(equals), 0) if found else 1
        (ours if found else theirs).extend(rest[:count])
        del rest[:count]
    return ours, theirs


def policy(*names: str) -> Callable[[str], str]:
    """A reader for the value of --map-by, --rank-by or --bind-to. Like mpirun, it takes a name that is cut short."""

    def is_among(word: str, choices: Sequence[str]) -> bool:
        return any(each.startswith(word.partition("=")[0]) for each in choices)

    def read(text: str) -> str:
        name, *modifiers = text.lower().split(":")
        if not text or not is_among(name, (*_PLACES, *names)):
            raise ValueError(f"one of: {', '.join(sorted((*_PLACES, *names)))}")
        if name == "ppr":
            count, place, *modifiers = (*modifiers, "", "")
            if not re.fullmatch("[1-9][0-9]{0,3}", count) or not is_among(place or "?", (*_PLACES, "node")):
                raise ValueError("a count and a place, as in ppr:4:node")
        known = name in ("dist", "pe-list") or all(is_among(each.partition(",")[0], _MODIFIERS) for each in modifiers)
        if not known:
            raise ValueError("modifiers that mpirun knows, such as :PE=4, :SPAN or :OVERSUBSCRIBE")
        return text

    return read


def check_one_program(command: Sequence[str]) -> None:
    """mpirun takes a lone colon for the start of another program. Here it would be an argument of the first."""
    rests = [command[at + 1 :] for at, word in enumerate(command[:-1]) if word == ":"]
    if any(rest[0].startswith("-") and rest[0].lstrip("-") in _KEYS and rest[2:] for rest in rests):
        fix = f"{_SEVERAL_PROGRAMS}; if the colon is an argument, put the whole command in sh -c '...'"
        raise UsageError("the line has several programs, joined by ':', and a job runs one", fix)
    if rests:
        report.warn(f"':' and what follows it are arguments of {command[0]}, and no second program", _SEVERAL_PROGRAMS)
