"""The docs agree with the program. The walk-throughs are also run whole, among the cluster's tests."""

import re
import shlex

import pytest
from typer.testing import CliRunner

from hvdctr.cli.app import app
from hvdctr.jobs import history, records
from hvdctr.remote.common.files import write_file
from hvdctr.settings import clusters
from tests.harness import manual, needs, promises
from tests.harness.cluster import REPOSITORY
from tests.harness.command import hvdctr

COMMANDS = manual.commands()
REFERENCE = REPOSITORY / "docs/commands.md"


def documented():
    """Less the tutorial's commands, which depend on each other, and which its own test runs."""
    for page in (each for each in manual.PAGES if each.stem != "tutorial"):
        text = page.read_text()
        lines = "\n".join(manual.blocks(text)).replace("\\\n", "").splitlines()
        lines += re.findall(r"\| `(hvdctr .*--(?:job-file|image) .*)` \|", text)
        for found in filter(None, (re.match(r"(?:salloc .* )?hvdctr (.*?)(?: &&.*)?$", line) for line in lines)):
            yield pytest.param(page, shlex.split(found[1], comments=True), id=f"{page.stem}: {found[1][:40]}")


@pytest.mark.slow
@pytest.mark.parametrize(("page", "words"), list(documented()))
def test_a_documented_command_is_taken(tmp_path, page, words):
    """With --dry-run, where it has that."""
    name = max((each for each in COMMANDS if words[: len(each.split())] == each.split()), key=len)
    flags, rest = manual.flags_of(COMMANDS[name]), words[len(name.split()) :]
    if "--dry-run" not in flags:
        assert {word.partition("=")[0] for word in rest if word.startswith("-")} <= flags.keys()
        assert not hasattr(COMMANDS[name], "commands") or rest[0].startswith("-")
        return
    if name == "build":
        builders = ["docker"] if "docker" in rest else ["docker", "enroot", "bwrap"]
        needs.need(any(map(needs.has_runtime, builders)), f"none of {builders} works here")
    if name == "delete":
        (tmp_path / "hvdctr/state/jobs/mine").mkdir(parents=True)
    if name == "stop":
        records.create(records.Record("mine", "ssh", ["true"]))
    if name == "clusters add":
        rest, name = rest[1:], f"{name} {rest[0]}"
    for each in ("lab", "campus"):
        write_file(clusters.own_file(each), b"image: ngc-tf2")
    if name == "rerun":
        history.save(history.Line("launch", str(tmp_path), {"image": [["--image", "app"]]}, ["true"], "mine"))
        rest, name = (rest[1:], "rerun mine") if rest[:1] == ["mine"] else (rest, name)
    for each in ("my.yaml", "Dockerfile", "mine.sqsh"):
        (tmp_path / each).write_text("base: debian\nsteps: [run: make]\n")

    done = hvdctr(f"{name} --dry-run", *rest, cwd=page.parent if page.parent.name == "examples" else tmp_path)

    assert done.stdout


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", path.read_text()) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings)]


def test_the_readme_names_every_page():
    assert {f"docs/{each.name}" for each in manual.PAGES[2:]} <= set(
        re.findall(r"docs/[\w.-]+", manual.PAGES[0].read_text())
    )


def test_the_command_reference_is_the_help():
    text = REFERENCE.read_text().partition("\n## ")[0]
    for name, command in COMMANDS.items():
        if name and not command.hidden and not hasattr(command, "commands"):
            said = CliRunner().invoke(app, [*name.split(), "--help"], prog_name="hvdctr", terminal_width=118).output
            text += f"\n## {name}\n\n```\n{said.strip()}\n```\n"
    if promises.RECORDING:
        REFERENCE.write_text(text)

    assert REFERENCE.read_text() == text, "write it anew with HVDCTR_TEST_RECORD=1"
