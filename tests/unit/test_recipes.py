import codecs
import json
import random

import pytest

from hvdctr.core.errors import HvdctrError
from hvdctr.images.build import bootstrap, building, dockerfile, recipe
from hvdctr.images.build.pace import Pace
from tests.harness import needs
from tests.harness.cluster import REPOSITORY
from tests.harness.command import hvdctr, refused

SAMPLE = """\
version: 1
base: ubuntu:22.04
steps:
  - apt: [git, curl]
  - pip:
      packages: [numpy==1.10]
      env:
        FLAG: no
  - env:
      LEVEL: 3.10
  - run: echo done
"""
# Its keys differ only in letter case, so they all stand for one place in the file.
ALIAS_BOMB = "l0: &l0 x\n" + "".join(
    f"l{n + 1}: &l{n + 1} {{ab: *l{n}, Ab: *l{n}, aB: *l{n}, AB: *l{n}}}\n" for n in range(18)
)


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "r.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return recipe.load(str(tmp_path / "r.yaml")).file

    return load


@pytest.mark.parametrize("name", recipe.bundled())
def test_the_dockerfiles_are_in_step_with_the_recipes(name):
    kept = REPOSITORY / f"Dockerfiles/{name}.Dockerfile"

    assert kept.read_text() == dockerfile.render(recipe.load(name)), f"hvdctr build {name} --print-dockerfile >{kept}"


def test_values_stay_as_written(load):
    steps = load(SAMPLE).steps

    assert (steps[0].apt, steps[1].pip.env, steps[2].env) == (("git", "curl"), {"FLAG": "no"}, {"LEVEL": "3.10"})


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + SAMPLE.encode(),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("  ", "\t"),
        SAMPLE.replace(": ", ":\t"),
        "# mine\n\n---\n" + SAMPLE.replace("\n", "  # why\n\n"),
        SAMPLE.replace("steps", "Steps").replace("apt", "APT").replace("packages", "Packages"),
        SAMPLE.replace("[git, curl]", "git curl"),
        SAMPLE.replace(": ", ":\N{NO-BREAK SPACE}"),
    ],
    ids=["crlf", "bom", "utf-16", "tab indent", "tab after colon", "comments", "letter case", "bare list", "pasted"],
)
def test_a_recipe_as_people_save_it(load, saved):
    assert load(saved) == load(SAMPLE)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("steps", "stpes", "line 3: stpes is not a known key; did you mean 'steps'"),
        ("[git, curl]", "[git, --purge]", "line 4: apt holds '--purge', which is not a package's name"),
        ("[git, curl]", "[git, curl", "line 5: not YAML"),
        ("- env:", "  env:", "line 5: steps must each have one of apt"),
        ("LEVEL", "LE VEL", "line 10: LE VEL cannot name a variable"),
        ("echo done", "{a: b}", "line 11: run must be one piece of text"),
        ("run: echo done", "copy: {from: a, to: b}", "line 11: to must be an absolute path"),
        ("version: 1", "version: 2", "line 1: version is '2', but this hvdctr reads version 1"),
        ("version: 1", "base: other", "line 2: this key is given twice"),
        (SAMPLE, "", "is empty"),
        (SAMPLE, "just words", "line 1: the recipe must be a mapping"),
        (SAMPLE, "a: &a [*a]", "too large or too deeply nested"),
        (SAMPLE, "#" * (2 << 20), "larger than 1 MiB"),
        (SAMPLE, ALIAS_BOMB, "too large or too deeply nested"),
        (SAMPLE, "a" + "\t" * 100_000 + "b: [", "line 1: not YAML"),
        ("echo done", r'"\UFFFFFFFF"', "escape that is no character"),
        ("echo done", r'"\U00110000"', "escape that is no character"),
        ("echo done", r'"\ud800"', r"line 11: a \u escape here is half a character"),
    ],
    ids=range(18),
)
def test_a_mistake_names_its_line(load, old, new, words):
    with pytest.raises(HvdctrError) as raised:
        load(SAMPLE.replace(old, new))

    assert words in raised.value.fact
    assert raised.value.fix


def test_mangled_recipes_are_read_or_refused(load):
    chance, outcomes = random.Random(4), set()
    for _ in range(400):
        text = list(SAMPLE)
        for _ in range(chance.randint(1, 4)):
            text[chance.randrange(len(text))] = chance.choice([*"\n\t:-[]{}&*!|>'\"#%\0é ", "", ": "])
        try:
            outcomes.add(type(load("".join(text))))
        except HvdctrError:
            outcomes.add(HvdctrError)
    assert outcomes == {recipe.RecipeFile, HvdctrError}


def test_the_ngc_tag_is_a_parameter():
    needs.runtime("bwrap")

    plan = json.loads(hvdctr("build ngc-tf1 --set tag=21.06-tf1-py3 --builder bwrap --dry-run --json").stdout)

    assert plan["base"] == "nvcr.io/nvidia/tensorflow:21.06-tf1-py3"
    refused(hvdctr("build ngc-tf1 --set tga=1", status=2), "has no parameter 'tga'", "its parameters are: tag")


def test_without_a_bootstrap_tool_the_base_is_debians_image(monkeypatch):
    needs.runtime("bwrap")
    monkeypatch.setattr(bootstrap, "available_tool", lambda: None)

    assert str(building.plan("cpu", building.BuildOptions(builder="bwrap")).base).endswith("debian:bookworm")


def test_build_refuses_before_any_slow_work(tmp_path):
    (tmp_path / "r.yaml").write_text("base: x\nsteps:\n- copy: {from: gone, to: /x}\n")
    (tmp_path / "taken.sqsh").write_text("mine")

    refused(hvdctr("build cpuu", status=1), "there is no recipe 'cpuu'", "cpu, ngc-tf1, ngc-tf2")
    refused(hvdctr("build r.yaml", cwd=tmp_path, status=1), "copies gone, which does not exist")
    refused(hvdctr("build -o taken.sqsh", cwd=tmp_path, status=1), "already exists", "--force")
    refused(hvdctr("build --builder docker", env={"DOCKER_HOST": f"unix://{tmp_path}/none"}, status=1), "cannot reach")
    assert (tmp_path / "taken.sqsh").read_text() == "mine"


def test_tabs_among_spaces_are_named_as_the_cause(load):
    with pytest.raises(HvdctrError) as raised:
        load(SAMPLE.replace("      LEVEL", "\tLEVEL"))

    assert "line 10 has a tab" in raised.value.fix


@pytest.mark.parametrize(
    ("typed", "packages"),
    [
        ("[numpy>=1.20,<2, pandas]", ["numpy>=1.20,<2", "pandas"]),
        ("numpy >= 1.20, < 2, pandas scipy!=1.9", ["numpy>=1.20,<2", "pandas", "scipy!=1.9"]),
        ("ray[tune, rllib],torch", ["ray[tune,rllib]", "torch"]),
        ("[numpy pandas]", ["numpy", "pandas"]),
        (
            "-r /opt/requirements.txt git+https://example.test/a@b",
            ["-r", "/opt/requirements.txt", "git+https://example.test/a@b"],
        ),
        (
            "['a; python_version < \"3.9\"', /opt/my wheels/b.whl]",
            ['a; python_version < "3.9"', "/opt/my wheels/b.whl"],
        ),
    ],
)
def test_requirements_as_people_type_them(load, typed, packages):
    assert list(load(f"version: 1.0\nsteps:\n  - pip: {typed}").steps[0].pip.packages) == packages


@pytest.mark.parametrize("typed", ["curl, git", "curl,git", "[curl git]"])
def test_apt_packages_as_people_type_them(load, typed):
    assert load(f"steps:\n  - apt: {typed}").steps[0].apt == ("curl", "git")


def test_a_version_that_yaml_takes_for_a_tag_is_refused(load):
    with pytest.raises(HvdctrError, match="put quotes around"):
        load("steps:\n  - pip: [numpy>=1.20, !=1.21 , scipy]")


def test_the_time_that_is_left_follows_the_machines_speed():
    pace = Pace(200)

    assert [pace.left(100, elapsed) for elapsed in (0, 80, 150)] == [
        "about 3 min 20 s left",
        "about 2 min left",
        "about 2 min 30 s left",
    ]
    pace.skip(195)
    assert pace.left(5) == "about 10 s left"
