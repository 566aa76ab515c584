"""`launch`'s settings from files: our job file, and horovodrun's --config-file."""

import re
from dataclasses import replace
from pathlib import Path

from hvdctr.core import report, yamlfiles
from hvdctr.core.yamlfiles import Value, plain_key
from hvdctr.jobs.schedulers import SCHEDULERS
from hvdctr.settings import shell_lines
from hvdctr.settings.flags import OFF, ON, Flag, Parsed, SchedulerFlags, Use
from hvdctr.settings.horovod_flags import KNOBS
from hvdctr.settings.launch_flags import SETTINGS

_STATES = {**dict.fromkeys(("true", "yes", "on", "1"), ON), **dict.fromkeys(("false", "no", "off", "0"), OFF)}
_FLAGS = {flag.key: flag for flag in SETTINGS}
_SCHEDULERS = [name for name in SCHEDULERS if name != "ssh"]  # those of `submit`, each of which may have a section
_JOINTS = {"hosts": ":", "mount": ":", "env": "="}
_LISTS = ("gpu-ids", "network-interfaces")


def job_file(
    path: Path, scheduler: SchedulerFlags | None = None, what: str = "job file", page: str = "docs/job-files.md"
) -> Parsed:
    root = yamlfiles.read(path, what, f"mend the {what}; {page} describes the format")
    given = {}
    command: tuple[str, ...] = ()
    for key, value in root.entries([*_FLAGS, "version", "command", *_SCHEDULERS]).items():
        if key == "version":
            if not re.fullmatch(yamlfiles.VERSION_1, value.text()):
                raise value.mistake("this hvdctr reads version 1 only; upgrade hvdctr")
        elif key == "command":
            command = _command(value)
        elif key not in _SCHEDULERS:
            given[key] = _uses(_FLAGS[key], value)
        elif scheduler and key == scheduler.name:
            given |= _for_scheduler(value, scheduler)
    return Parsed(given, command)


def _for_scheduler(section: Value, scheduler: SchedulerFlags) -> dict[str, list[Use]]:
    """Besides our flags for a scheduler, its section may hold any option that the scheduler passes on."""
    known = {spelling[2:].lower(): flag for flag in scheduler.flags for spelling in flag.spellings.split()}
    if isinstance(section.content, dict):
        for written, value in section.content.items():
            key, text = plain_key(written), str(value.content).lower()
            is_switch = text.isalpha() and text in _STATES
            if key not in known and (flag := scheduler.other(f"--{key}" if is_switch else f"--{key}=")):
                known[key] = flag
    return {known[key].key: _uses(known[key], value) for key, value in section.entries(known).items()}


def horovod_config(path: Path) -> Parsed:
    root = yamlfiles.read(path, "config file", "mend the file; its keys are those of horovodrun's --config-file")
    sections: dict[str, dict[str, Flag]] = {}
    for knob in KNOBS:
        name, _, key = plain_key(knob.in_config).partition(".")
        sections.setdefault(name, {})[key] = _FLAGS[knob.name]
    sections["logging"]["hide-timestamp"] = _FLAGS["log-with-timestamp"]  # its older name, and its opposite
    given = {}
    for name, section in root.entries(["controller", *sections]).items():
        if name == "controller":
            controller = str(section.content).lower()
            if controller not in ("mpi", "gloo", "js", "jsrun"):
                raise section.mistake("controller must be mpi or gloo")
            given["gloo"] = [Use("controller", (ON if controller == "gloo" else OFF,), section.where)]
            continue
        for key, value in section.entries(sections[name]).items():
            flag = sections[name][key]
            (use,) = _uses(flag, value)
            if key == "hide-timestamp":
                use = replace(use, values=(OFF if use.values == (ON,) else ON,))
            given[flag.key] = [use]
    return Parsed(given)


def _command(value: Value) -> tuple[str, ...]:
    words = tuple(item.text() for item in value.items())
    is_one_line = len(words) == 1 and re.match(r"[\w.-]+ ", words[0])
    if isinstance(value.content, list) and not is_one_line:
        return words
    # Outside a | block, YAML makes a space of the line break after a backslash.
    text = re.sub(r"(?<=\s)\\ (?=\S)", "", words[0].replace("\N{NO-BREAK SPACE}", " ")) if words else ""
    try:
        return shell_lines.command(text)
    except ValueError as problem:
        raise value.mistake(f"the command is not one that a shell can read: {str(problem).lower()}") from None


def _uses(flag: Flag, value: Value) -> list[Use]:
    """The uses of a flag on the command line that a value in a file stands for."""

    def use(source: Value, *texts: str) -> Use:
        return Use(value.name, texts, source.where)

    if flag.key == "mca":
        if not isinstance(value.content, dict):
            raise value.mistake("mca must be a mapping of parameters to values, as in mca: {pml: ob1, btl: ^openib}")
        return [use(each, name, _one_text(each)) for name, each in value.content.items()]
    if isinstance(value.content, dict) and "=" in flag.values:
        return [use(each, f"{name}={_one_text(each)}") for name, each in value.content.items()]
    if flag.adds_up or flag.key == "hosts":
        return [use(item, text) for item in value.items() for text in _texts(flag, item, item is value)]
    if len(flag.values.split()) == 2:
        words = [word for item in value.items() for word in item.text().split()]
        if len(words) != 2:
            raise value.mistake(f"{value.name} takes two values, as in [10, 100]")
        return [use(value, *words)]
    if flag.key in _LISTS:
        return [use(value, ",".join(item.text() for item in value.items()))]
    text = _one_text(value)
    if not flag.values and text.lower() not in _STATES:
        raise value.mistake(f"{value.name} must be true or false")
    return [use(value, text if flag.values else _STATES[text.lower()])]


def _texts(flag: Flag, item: Value, is_whole: bool) -> list[str]:
    """What one item of a list stands for. YAML makes a mapping of `a: 4`, and one text of `a, b`."""
    if isinstance(item.content, dict) and (joint := _JOINTS.get(flag.key)):
        pairs = ((key, _one_text(each)) for key, each in item.content.items())
        return [f"{key}{joint}{text}" if text or joint == "=" else key for key, text in pairs]
    text = item.text()
    if is_whole and flag.key in ("collect", "mount"):
        paths = re.split(r",\s+" if "=" in text else r",\s*", text)
        if spaced := [each for each in paths if " " in each]:
            report.warn(f"{item.where}: {spaced[0]!r} is taken as one path", "for several, write a list: [a, b]")
        return paths
    words = re.split(r",?\s+|,(?=[A-Z_][A-Z0-9_]*=)" if re.match(r"\w+=[^=,]*(,|$)", text) else r",?\s+", text)
    are_variables = (
        is_whole and flag.key == "env" and all(re.fullmatch(r"[A-Z_][A-Z0-9_]*=\S*", each) for each in words)
    )
    return words if are_variables else [text]


def _one_text(value: Value) -> str:
    if isinstance(value.content, list):
        raise value.mistake(f"{value.name} takes one value, not a list")
    return value.text()
