"""`launch`'s settings from files: our job file, and horovodrun's --config-file."""

import difflib
import shlex
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from hvdctr.core import yamlfiles
from hvdctr.core.yamlfiles import Document, Place
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, Scheduler, Use
from hvdctr.settings.horovod_flags import KNOBS
from hvdctr.settings.launch_flags import SETTINGS

JOB_FILE_FORMAT = "1"
_STATES = {**dict.fromkeys(("true", "yes", "on", "1"), ON), **dict.fromkeys(("false", "no", "off", "0"), OFF)}
_FLAGS = {flag.key: flag for flag in SETTINGS}
_SCHEDULERS = ("slurm", "k8s")
_LISTS = ("gpu-ids", "network-interfaces")


def job_file(path: Path, scheduler: Scheduler | None = None) -> Parsed:
    document = yamlfiles.read(path, "job file", "mend the job file; docs/job-files.md describes the format")
    given = {}
    command: tuple[str, ...] = ()
    for key, (place, value) in _entries(
        document, (), document.values, [*_FLAGS, "version", "command", *_SCHEDULERS]
    ).items():
        if key == "version":
            if value != JOB_FILE_FORMAT:
                raise document.mistake(place, f"this hvdctr reads version {JOB_FILE_FORMAT} only; upgrade hvdctr")
        elif key == "command":
            command = _command(document, place, value)
        elif key not in _SCHEDULERS:
            given[key] = _uses(document, place, _FLAGS[key], value)
        elif scheduler and key == scheduler.name:
            given |= _for_scheduler(document, place, value, scheduler)
    return Parsed(given, command)


def _for_scheduler(document: Document, place: Place, mapping: Any, scheduler: Scheduler) -> dict[str, list[Use]]:
    known = {spelling[2:].lower(): flag for flag in scheduler.flags for spelling in flag.spellings.split()}
    for written, value in mapping.items() if isinstance(mapping, dict) else ():
        key, is_state = _plain(written), str(value).isalpha() and str(value).lower() in _STATES
        if key not in known and (flag := scheduler.other(f"--{key}" if is_state else f"--{key}=")):
            known[key] = flag
    entries = _entries(document, place, mapping, known)
    return {known[key].key: _uses(document, inner, known[key], value) for key, (inner, value) in entries.items()}


def _plain(key: str) -> str:
    return key.lower().replace("_", "-")


def horovod_config(path: Path) -> Parsed:
    document = yamlfiles.read(path, "config file", "mend the file; its keys are those of horovodrun's --config-file")
    names = {knob.in_config.replace("_", "-"): knob.name for knob in KNOBS}
    names["logging.hide-timestamp"] = "log-with-timestamp"  # its older name, and its opposite
    sections = ["controller", *dict.fromkeys(name.partition(".")[0] for name in names)]
    given = {}
    for section, (place, content) in _entries(document, (), document.values, sections).items():
        if section == "controller":
            controller = str(content).lower()
            if controller not in ("mpi", "gloo", "js", "jsrun"):
                raise document.mistake(place, "controller must be mpi or gloo")
            given["gloo"] = [Use("controller", (ON if controller == "gloo" else OFF,), document.where(place))]
            continue
        keys = [name.partition(".")[2] for name in names if name.startswith(f"{section}.")]
        for key, (inner, value) in _entries(document, place, content, keys).items():
            flag = _FLAGS[names[f"{section}.{key}"]]
            (use,) = _uses(document, inner, flag, value)
            opposite = replace(use, values=(OFF if use.values == (ON,) else ON,))
            given[flag.key] = [opposite if key == "hide-timestamp" else use]
    return Parsed(given)


def _entries(document: Document, place: Place, mapping: Any, known: Collection[str]) -> dict[str, tuple[Place, Any]]:
    """A mapping's values by their keys' plain spelling. A key without a value counts as absent."""
    if not isinstance(mapping, dict):
        raise document.mistake(place, "this must be a mapping of keys to values")
    found = {}
    for written, value in mapping.items():
        key = _plain(written)
        if key in found:
            raise document.mistake((*place, written), f"{written} is given twice")
        if key not in known:
            near = difflib.get_close_matches(key, known, 1)
            raise document.mistake(
                (*place, written), f"{written} is not a known key" + (f"; did you mean {near[0]!r}?" if near else "")
            )
        found[key] = ((*place, written), value)
    return {key: entry for key, entry in found.items() if entry[1] not in ("", "null", "~", [], {})}


def _texts(document: Document, place: Place, value: Any) -> list[tuple[Place, str]]:
    items = (
        [((*place, index), item) for index, item in enumerate(value)] if isinstance(value, list) else [(place, value)]
    )
    for inner, item in items:
        if not isinstance(item, str) or "\0" in item:
            raise document.mistake(inner, "this must be plain text; put quotes around text that holds ': '")
    return items


def _command(document: Document, place: Place, value: Any) -> tuple[str, ...]:
    words = [text for _, text in _texts(document, place, value)]
    try:
        return tuple(words if isinstance(value, list) else shlex.split(value.replace("\N{NO-BREAK SPACE}", " ")))
    except ValueError as problem:
        raise document.mistake(place, f"the command cannot be split into words: {str(problem).lower()}") from None


def _uses(document: Document, place: Place, flag: Flag, value: Any) -> list[Use]:
    def use(where: Place, *values: str) -> Use:
        return Use(str(place[-1]), values, document.where(where))

    if isinstance(value, dict) and (flag.key == "mca" or "=" in flag.values):
        pairs = [((*place, name), name, _one_text(document, (*place, name), each)) for name, each in value.items()]
        return [use(at, f"{name}={text}") if flag.key != "mca" else use(at, name, text) for at, name, text in pairs]
    if flag.key == "mca":
        raise document.mistake(place, "mca must be a mapping of parameters to values")
    if flag.adds_up or flag.key == "hosts":
        return [use(at, text) for at, text in _texts(document, place, value)]
    if len(flag.values.split()) == 2:
        words = " ".join(text for _, text in _texts(document, place, value)).split()
        if len(words) != 2:
            raise document.mistake(place, f"{place[-1]} takes two values, as in [10, 100]")
        return [use(place, *words)]
    if flag.key in _LISTS:
        return [use(place, ",".join(text for _, text in _texts(document, place, value)))]
    text = _one_text(document, place, value)
    if not flag.values and text.lower() not in _STATES:
        raise document.mistake(place, f"{place[-1]} must be true or false")
    return [use(place, text if flag.values else _STATES[text.lower()])]


def _one_text(document: Document, place: Place, value: Any) -> str:
    if isinstance(value, list):
        raise document.mistake(place, f"{place[-1]} takes one value, not a list")
    return _texts(document, place, value)[0][1]
