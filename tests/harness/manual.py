"""Reading the commands out of the docs, and out of hvdctr itself."""

import re

import typer

from hvdctr.cli.app import app
from hvdctr.cli.unparsed import Unparsed
from tests.harness.cluster import REPOSITORY

PAGES = [REPOSITORY / "README.md", REPOSITORY / "examples/README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(text, language="sh"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", text)


def walk(heading, instead):
    """The scripts of one of the walk-throughs. `instead` has what stands in for the things that the test hosts lack."""
    sections = (REPOSITORY / "docs/walkthroughs.md").read_text().split("\n## ")
    (section,) = (each for each in sections if each.startswith(heading))
    for theirs, ours in instead.items():
        assert theirs in section
        section = section.replace(theirs, str(ours))
    return blocks(section)


def commands(group=None, path=""):
    """Each by its words, as in `images list`."""
    group = group or typer.main.get_command(app)
    found = {path: group}
    for name, each in getattr(group, "commands", {}).items():
        found |= commands(each, f"{path} {name}".strip())
    return found


def flags_of(command):
    """With the number of values that each takes."""
    if isinstance(command, Unparsed):
        return {word: len(flag.values.split()) for flag in command.table() for word in flag.words}
    options = [each for each in command.params if each.param_type_name == "option"]
    return {word: int(not each.is_flag) for each in options for word in (*each.opts, *each.secondary_opts)}
