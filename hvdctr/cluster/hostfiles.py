"""Hostfiles, as Open MPI, MPICH, PBS, LSF and Grid Engine write them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hvdctr.cluster import hosts
from hvdctr.cluster.hosts import Host
from hvdctr.core import report
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.core.textfiles import read_text

_FORMS = "write one host a line, as `a slots=4`, `a:4` or just `a`"
# Each setting by all its spellings: those of Open MPI's hostfile_lex.l, and of MPICH's Hydra and MPD.
_KEYS = {
    **dict.fromkeys(("slots", "slot", "count", "cpu"), "slots"),
    **{key: "max_slots" for word in ("slots", "count", "cpu") for key in (f"max_{word}", f"{word}_max")},
    **dict.fromkeys(("user", "username", "user_name"), "user"),
    **dict.fromkeys(("boards", "sockets", "sockets_per_board", "cores", "cores_per_socket"), "hardware"),
    **{key: key for key in ("port", "binding", "ifhn")},
}
_WITHOUT_EFFECT = {"binding": "--bind-to", "ifhn": "--network-interfaces"}  # and the flag that has that effect
_COMMENT = re.compile(r"(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_GRID_ENGINE = re.compile(r"(\S+ \d+) [^\s=]+@[^\s=]+(?: [^\s=]+)?")  # host, slots, queue and processors


def read(path: Path, what: str = "hostfile") -> list[Host]:
    found = parse(read_text(path, what).split("\n"), str(path))
    if not found:
        raise UsageError(f"the {what} {path} names no host", _FORMS)
    return found


def parse(lines: Sequence[str], origin: str) -> list[Host]:
    excluded: set[str] = set()
    unused: set[str] = set()

    def listed() -> Iterator[Host]:
        text = _COMMENT.sub(lambda found: " " + "\n" * found[0].count("\n"), "\n".join(lines))
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            try:
                if line.startswith("^"):
                    excluded.update(each.name.lower() for each in _line(line[1:], unused))
                else:
                    yield from _line(line, unused)
            except HvdctrError as error:
                raise UsageError(f"{origin}, line {number}: {error.fact}", error.fix) from None

    found = hosts.merged(listed())
    for key in sorted(unused):
        report.warn(f"{origin}: {key}= has no effect here", f"use {_WITHOUT_EFFECT[key]}")
    return [each for each in found if each.name.lower() not in excluded]


def _line(line: str, unused: set[str]) -> list[Host]:
    """`unused` gets the keys that the user should know to have no effect."""
    line = re.sub(r" ?([=:,]) ?", r"\1", " ".join(line.split()))
    if re.match(r"rank \d+=", line, re.IGNORECASE):
        raise UsageError("this is a line of a rankfile", f"{_FORMS}, and place the ranks with --map-by")
    if re.match(r"\+[ne]", line, re.IGNORECASE):
        raise UsageError(f"{line.split()[0]!r} is a position in an allocation", "write the host's name")
    if shorter := _GRID_ENGINE.fullmatch(line) or re.fullmatch(r"([^\s,:]*[^\s,:\d][^\s,:]*,\d+)", line):
        line = shorter[1] if " " in line else shorter[1].replace(",", " ")
    if not (words := line.split()):
        return []
    found, settings = hosts.parse(words[0]), _settings(words[1:])
    if "slots" in settings and found[0].slots:
        raise UsageError("the slots are given twice", _FORMS)
    unused |= settings.keys() & _WITHOUT_EFFECT.keys()
    slots, port = settings.get("slots") or settings.get("max_slots"), settings.get("port")
    if "user" in settings:
        found = [replace(each, user=each.user or hosts.parse_item(f"{settings['user']}@a")[0].user) for each in found]
    return [
        replace(each, slots=each.slots or (int(slots) if slots else None), port=int(port) if port else None)
        for each in found
    ]


def _settings(words: Sequence[str]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for word in words:
        written, equals, value = f"slots={word}".partition("=") if word.isdigit() else word.partition("=")
        key = _KEYS.get(written.lower().replace("-", "_"))
        is_number = re.fullmatch(r"0*[1-9][0-9]{0,8}", value)
        if equals and not key:
            raise UsageError(
                f"a hostfile has no setting {written!r}", "its settings are slots, max_slots, user and port"
            )
        if not key or (key in ("slots", "max_slots") and not is_number):
            raise UsageError(f"{word!r} is not a number of slots, from 1 up", _FORMS)
        if key == "port" and not (is_number and int(value) < 65536):
            raise UsageError(f"{word!r} is not a port", "give one from 1 to 65535")
        if key in settings and key != "hardware":
            raise UsageError(f"the {key} {'are' if key.endswith('s') else 'is'} given twice", _FORMS)
        settings[key] = value
    return settings
