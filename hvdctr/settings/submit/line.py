"""What both forms of `submit` share: launch's flags, and Arena's way of writing the command."""

import io
import os
import re
import shlex
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from hvdctr.core import report
from hvdctr.core.errors import UsageError
from hvdctr.settings import bench_flags, flags, launch_settings, layering, mpirun_flags, shell_lines
from hvdctr.settings.flags import Flag, Parsed, SchedulerFlags, Use
from hvdctr.settings.launch_flags import FLAGS, OF_NAMED_HOSTS

_INSTEAD = {  # launch's flags that a submitted job cannot have
    **dict.fromkeys(OF_NAMED_HOSTS, "leave it out: the scheduler chooses the hosts, and --workers says how many"),
    "spare": "leave it out: the scheduler finds another node when it starts the job again",
    "check-build": "run `hvdctr launch --image IMAGE --check-build`",
    "jsrun": "leave it out",
    "version": "run `hvdctr --version`",
    "json": "leave it out, and follow the job with `hvdctr get NAME --json`",
}
_SCHEDULERS_LETTERS = ("-N", "-n", "-p", "-i", "-v")
_LAUNCHERS = ("mpirun", "mpiexec", "orterun", "horovodrun")
_INTERPRETER = re.compile(r"python.*|(ba|da|z)?sh|env|.*\.\w+")

WORKERS = Flag("workers", "--workers --nodes", "N", "How many nodes, or pods. Default: 1.", "The job")


def launch_flags(without: Collection[str] = ()) -> list[Flag]:
    kept = (flag for flag in FLAGS if flag.key not in (*_INSTEAD, *without))
    return [
        replace(flag, spellings=" ".join(each for each in flag.spellings.split() if each not in _SCHEDULERS_LETTERS))
        for flag in kept
    ]


def other_flag(spelling: str) -> Flag | None:
    """One of mpirun's options; or one of launch's that does not apply, which is refused by name."""
    typed = spelling.rstrip("=")
    if len(typed) == 2:  # a single letter is the scheduler's
        return None
    found = next((flag for flag in FLAGS if typed in flag.words), None) or mpirun_flags.flag(spelling)
    if found and found.key in _INSTEAD:
        raise UsageError(f"a submitted job cannot have {typed}", _INSTEAD[found.key])
    return found


def help_text(usage: str, own: Sequence[Flag], shown: Collection[str], more: str) -> str:
    table = [*flags.section("The job", *(flag for flag in launch_flags() if flag.key in shown)), *own]
    head = f"hvdctr submit {usage} --image IMAGE [OPTIONS]"
    return f"Usage: {head} COMMAND...\n       {head} bench NAME [OPTIONS]\n{flags.help_text(table)}\n\n{more}"


def benchmark_in(given: Parsed) -> Parsed | None:
    """If the command is a benchmark's line: the same settings, with that line's among them."""
    words = given.command[1:] if given.command[:1] == ("hvdctr",) else given.command
    if words[:1] == ("bench",) and words[1:2] and words[1] in bench_flags.ABOUT:
        return bench_flags.parse(words[1], words[2:], launch_flags()).over(replace(given, command=()), FLAGS)
    return None


def unwrapped(given: Parsed, is_a_line: Callable[[str], bool] = lambda word: bool(word.split()[1:])) -> Parsed:
    """Take a benchmark's or mpirun's flags out of the command, which may be one string, as for Arena."""
    if benchmark := benchmark_in(given):
        return benchmark
    command, text = given.command, None
    if command and is_a_line(command[0]) and not os.path.exists(command[0]):
        text = f"{command[0]} {shlex.join(command[1:])}".replace("\\\n", "")
        try:
            command = tuple(shlex.split(text))
        except ValueError:
            raise UsageError("a quote in the command is not closed", "close it") from None
    count = len(command)
    if command and os.path.basename(command[0]) in _LAUNCHERS:
        inner = mpirun_flags.parse(command[1:])
        command, given = inner.command, given.over(replace(inner, given=_as_ours(inner)), FLAGS)
    if command and (command[0].isdigit() or re.fullmatch(r"[\w.-]+(:\d+|(:\d+)?,.+)", command[0])):
        fix = "hosts cannot be named here; and the value of an option such as --nice goes after a ="
        raise UsageError(f"{command[0]!r} stands where the command should", fix)
    if command[:1] == ("srun",):
        if command[1:2] and command[1].startswith("-"):
            raise UsageError("hvdctr starts the ranks, and not srun", "leave out srun and its options")
        command = command[1:]
    if not text:
        return replace(given, command=command)
    rest = _after_words(text, count - len(command))
    if (plain := shell_lines.plain_words(rest)) is not None:
        return replace(given, command=tuple(plain))
    if {*_LAUNCHERS, "srun"} & set(command):
        raise UsageError("mpirun is not the first word of the command", "write \"mpirun sh -c 'cd code && ...'\"")
    return replace(given, command=_in_a_shell(rest, given.text("shell")))


def _in_a_shell(line: str, shell: str | None) -> tuple[str, ...]:
    try:
        return (shell, "-c", line) if shell else shell_lines.command(line)
    except ValueError as problem:
        raise UsageError(f"the command is not one that a shell can read: {problem}", "mend its quotes") from None


def is_no_path(word: str) -> bool:
    """Whether this is a whole command, and not the path of a program that has a space in it."""
    first, *others = word.split() or [""]
    is_program = os.path.isfile(first) or "bin/" in first or _INTERPRETER.fullmatch(os.path.basename(first))
    is_path = others and first.startswith(("/", "./")) and "/" in others[-1] and all(x[0] not in "-/." for x in others)
    return bool(others and (is_program or not is_path or shell_lines.plain_words(word) is None))


def _as_ours(inner: Parsed) -> dict[str, list[Use]]:
    """Our settings for those on an inner mpirun line. Its hosts and logins give way to the scheduler's.

    --spare is not mpirun's, so it stays, to be refused. A bare -x is dropped: ranks have the container's variables.
    """
    found = inner.without([key for key in OF_NAMED_HOSTS if key != "spare"]).given
    found["env"] = [use for use in found.get("env", []) if "=" in use.values[0]]
    return {key: uses for key, uses in found.items() if uses}


def _after_words(text: str, count: int) -> str:
    stream = io.StringIO(text)
    words = shlex.shlex(stream, posix=True)
    words.whitespace_split, words.commenters = True, ""
    for _ in range(count):
        words.get_token()
    return stream.read().strip()


def with_files(given: Parsed, scheduler: SchedulerFlags) -> Parsed:
    given = layering.with_files(given, replace(scheduler, unused=[*scheduler.unused, *_INSTEAD]))
    if "dry-run" in given and given.given.keys() & {"job-file", "cluster"}:
        for line in given.origin_lines():
            report.note(line)
    if not launch_settings.starts_workers(given):
        raise UsageError("a submitted job needs an image", "name one with --image; on Slurm, --runtime host needs none")
    if keys := [key for key in _INSTEAD if key in given and key != "json" and given.text(key) != flags.OFF]:
        use = given.given[keys[0]][0]
        raise UsageError(f"{use.place or use.name}: a submitted job cannot have {keys[0]}", _INSTEAD[keys[0]])
    return given
