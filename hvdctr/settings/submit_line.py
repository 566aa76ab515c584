"""What both forms of `submit` share: launch's flags, and Arena's way of writing the command."""

import io
import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from hvdctr.core.errors import UsageError
from hvdctr.settings import bench_flags, flags, launch_settings
from hvdctr.settings.flags import Flag, Parsed, SchedulerFlags, Use
from hvdctr.settings.launch_flags import FLAGS

_PLACE = ("hosts", "hostfile", "port", "ssh-identity-file", "ssh-dir", "ssh-config", "host-discovery-script")
_NEVER = (*_PLACE, "detach", "check-build", "jsrun", "version", "json")
_SCHEDULERS_LETTERS = ("-n", "-p", "-i", "-v")
_MPIRUNS_OWN = dict.fromkeys(("oversubscribe", "display-map", "display-allocation", "report-bindings", "quiet"), "")
_MPIRUNS_OWN |= dict.fromkeys(("N", "npernode", "rank-by", "timeout"), "VALUE")
_SHELL_MARKS = re.compile(r"[|&;<>()$`*?\n]|^\s*\w+=")

WORKERS = Flag("workers", "--workers --nodes", "N", "How many nodes, or pods. Default: 1.", "The job")


def launch_flags(without: Collection[str] = ()) -> list[Flag]:
    kept = (flag for flag in FLAGS if flag.key not in (*_NEVER, *without))
    return [
        replace(flag, spellings=" ".join(each for each in flag.spellings.split() if each not in _SCHEDULERS_LETTERS))
        for flag in kept
    ]


def help_text(usage: str, own: Sequence[Flag], shown: Collection[str], more: str) -> str:
    table = [*flags.section("The job", *(flag for flag in launch_flags() if flag.key in shown)), *own]
    head = f"hvdctr submit {usage} --image IMAGE [OPTIONS]"
    return f"Usage: {head} COMMAND...\n       {head} bench NAME [OPTIONS]\n{flags.help_text(table)}\n\n{more}"


def unwrapped(given: Parsed) -> Parsed:
    """Take a benchmark's or mpirun's flags out of the command, which may be one string, as for Arena."""
    command, text = given.command, None
    words = command[1:] if command[:1] == ("hvdctr",) else command
    if words[:1] == ("bench",) and words[1:2] and words[1] in bench_flags.ABOUT:
        return bench_flags.parse(words[1], words[2:], launch_flags()).over(replace(given, command=()), FLAGS)
    if command and command[0].split()[1:] and not os.path.exists(command[0]):
        text = f"{command[0]} {shlex.join(command[1:])}".replace("\\\n", "")
        try:
            command = tuple(shlex.split(text))
        except ValueError:
            raise UsageError("a quote in the command is not closed", "close it") from None
    count = len(command)
    if command and os.path.basename(command[0]) in ("mpirun", "mpiexec", "horovodrun"):
        inner = flags.parse(FLAGS, command[1:], other=_other_mpirun_flag)
        command, given = inner.command, given.over(replace(inner, given=_as_ours(inner)), FLAGS)
    if text and _SHELL_MARKS.search(rest := _after_words(text, count - len(command))):
        if {"mpirun", "mpiexec", "horovodrun"} & set(command):
            raise UsageError("mpirun is not the first word of the command", "write \"mpirun sh -c 'cd code && ...'\"")
        command = (given.text("shell") or "sh", "-c", rest)
    return replace(given, command=command)


def _other_mpirun_flag(spelling: str) -> Flag | None:
    name = spelling.strip("-=")
    return Flag(f"mpirun {name}", spelling, _MPIRUNS_OWN[name], "") if name in _MPIRUNS_OWN else None


def _as_ours(inner: Parsed) -> dict[str, list[Use]]:
    """Our settings for those on an inner mpirun line. A bare -x is dropped: ranks have the container's variables."""
    found: dict[str, list[Use]] = {}
    for key, use in ((key, use) for key, uses in inner.given.items() for use in uses):
        if key.startswith("mpirun "):
            words = [use.name, *use.values] if _MPIRUNS_OWN[key.split()[1]] else [use.name]
            found.setdefault("mpi-args", []).append(Use(use.name, (shlex.join(words),)))
        elif key not in _PLACE and (key != "env" or "=" in use.values[0]):
            found.setdefault(key, []).append(use)
    return found


def _after_words(text: str, count: int) -> str:
    stream = io.StringIO(text)
    words = shlex.shlex(stream, posix=True)
    words.whitespace_split, words.commenters = True, ""
    for _ in range(count):
        words.get_token()
    return stream.read().strip()


def with_files(given: Parsed, scheduler: SchedulerFlags | None = None) -> Parsed:
    given = launch_settings.with_files(given, scheduler)
    if "image" not in given:
        raise UsageError("a submitted job needs an image", "name one with --image")
    if keys := [key for key in _NEVER if key in given and key not in ("detach", "json")]:
        raise UsageError(f"{given.given[keys[0]][0].place}: a submitted job cannot have {keys[0]}", "leave it out")
    return given
