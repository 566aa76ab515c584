"""The settings of --pip, --requirements, --cache-limit and rerun."""

import random
import re

import pytest

from hvdctr.cluster.packages.request import Request, latest, lines
from hvdctr.core.errors import HvdctrError, UsageError
from hvdctr.jobs import history
from hvdctr.settings import values
from tests.harness import needs
from tests.harness.command import hvdctr, output, refused


@pytest.mark.parametrize("seed", range(20))
def test_how_a_requirements_file_is_saved_changes_nothing(tmp_path, seed):
    chance, path = random.Random(seed), tmp_path / "requirements.txt"
    wanted = chance.sample(
        ["a==1", "b[x,y]>=2 ; python_version>'3'", "git+https://h/r#egg=c", "--pre", "d @ file:///e"], 3
    )
    path.write_text("\n".join(wanted))
    plain = Request(files=(str(path),)).inputs()
    typed = []
    for line in wanted:
        cut = chance.randrange(1, len(line))
        line = f"{line[:cut]}\\\n{line[cut:]}" if chance.random() < 0.3 and line[cut] != "#" else line
        typed += [
            chance.choice(("", " ", "\t")) + line + chance.choice(("", "  # why", "\t")),
            chance.choice(("", "# x")),
        ]
    text = "\n".join(typed)
    path.write_bytes(text.replace("\n", chance.choice(("\n", "\r\n"))).encode(chance.choice(("utf-8-sig", "utf-16"))))

    assert list(lines(text)) == wanted
    assert Request(files=(str(path),)).inputs() == plain


@pytest.mark.parametrize("changed", ["more/inner.txt", "more/wheels/a.whl", "lib/setup.py", "x.tar.gz", "pins.txt"])
def test_all_that_a_request_names_is_among_its_inputs(tmp_path, changed):
    files = {
        "all.txt": "-r more/inner.txt\n-e ./lib[extra]\n--constraint=pins.txt",
        "more/inner.txt": "-f wheels\n-r ../all.txt",
    }
    for name, text in (
        dict.fromkeys(("more/wheels/a.whl", "lib/setup.py", "x.tar.gz", "pins.txt"), "") | files
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(text)
    request = Request(("x.tar.gz", "lib"), (str(tmp_path / "all.txt"),), str(tmp_path))
    before = request.inputs().digest
    (tmp_path / "lib/build").mkdir()
    (tmp_path / "lib/build/made.py").touch()
    assert request.inputs().digest == before

    with (tmp_path / changed).open("a") as stream:
        stream.write("\nmore")

    assert request.inputs().digest != before


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("--no-index --find-links wheels", "wheels/new.whl"),
        ("--pre -f'${PLACE}/wheels'", "wheels/new.whl"),
        ("-r ${PLACE}/wheels/README", "wheels/README"),
        ("-r file://${PLACE}/wheels/README", "wheels/README"),
        ("-f .", "new.whl"),
        ("-e wheels", "wheels/mine/build/steps.py"),
    ],
)
def test_inputs_that_git_ignores_or_a_variable_names(tmp_path, monkeypatch, line, changed):
    monkeypatch.setenv("PLACE", str(tmp_path))
    output(needs.program("git"), "init", tmp_path)
    (tmp_path / "wheels/mine/build").mkdir(parents=True)
    for name, text in {".gitignore": "*.whl", "wheels/README": "", "all.txt": line}.items():
        (tmp_path / name).write_text(text)
    request = Request((), (str(tmp_path / "all.txt"),), str(tmp_path))
    before = request.inputs().digest

    (tmp_path / changed).write_text("more")

    assert request.inputs().digest != before


@pytest.mark.parametrize("line", ["-r loop", "-r a\0b", "-f 'open", "-r file://[bad/x"])
def test_a_line_that_leads_nowhere(tmp_path, line):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "all.txt").write_text(line)

    with pytest.raises(HvdctrError, match=r"cannot read"):
        Request(files=(str(tmp_path / "all.txt"),)).inputs()


def test_a_later_spec_overrides_one_for_the_same_package():
    specs = "Py_Yaml==5", "a[x]", "a[y]", "./a", "b; python_version<'3'", "py-yaml>=6", "b"

    assert latest(specs) == ("py-yaml>=6", "a[x]", "a[y]", "./a", "b; python_version<'3'", "b")


def test_the_packages_that_pip_specs_name():
    specs = "tensorflow-cpu==2.1", " torch[x] >=2", "dist/jaxlib-0.4-py3-none-any.whl", "nvidia-nccl-cu12"

    assert Request(specs).named == ["tensorflow-cpu", "torch", "jaxlib", "nvidia-nccl-cu12"]


@pytest.mark.parametrize("spec", ["", "--index-url=x", "git+ssh://me:secret$@host/repo", "git+https://secret@host/r"])
def test_what_is_no_spec(spec):
    with pytest.raises(UsageError) as raised:
        Request((spec,))

    assert "secret" not in raised.value.fact


@pytest.mark.parametrize(
    ("text", "size"), [("50GB", 50 * 10**9), ("1.5 g", 15 * 10**8), ("800MiB", 800 << 20), ("0k", 0)]
)
def test_sizes(text, size):
    assert values.size(text) == size


def test_settings_that_are_refused():
    refused(hvdctr("launch --dry-run --image x --cache-limit 50 true", status=2), "with its unit")
    refused(hvdctr("launch --dry-run --pip einops true", status=2), "--image")
    refused(hvdctr("submit k8s --dry-run --image x --pip einops true", status=2), "in the image")


@pytest.mark.parametrize("verb", ["slurm", "k8s"])
def test_a_submitted_job_is_submitted_again(tmp_path, verb):
    settings = {"image": [["--image", "team/app:1"]], "workers": [["--workers", "2"]], "env": [["-x", "A=1"]]}
    history.save(history.Line(verb, str(tmp_path), settings, ["python", "train.py"], "mine"))

    again = hvdctr("rerun mine --dry-run --workers 3 --env B=2").stdout

    line = f"submit {verb} --dry-run --name mine --image team/app:1 --workers 3 --env A=1 --env B=2 python train.py"
    fresh = hvdctr(line, cwd=tmp_path).stdout
    assert re.sub("id: x.*", "", again) == re.sub("id: x.*", "", fresh)


def test_a_rerun_that_does_not_start_changes_nothing(tmp_path):
    line = history.Line("launch", str(tmp_path), {}, ["true"], None)
    history.save(line)

    assert hvdctr("rerun -H a --help", cwd=tmp_path).stdout.startswith("Usage: hvdctr rerun")
    refused(hvdctr("rerun --image nosuch.sqsh", cwd=tmp_path, status=None))

    assert history.load(None, str(tmp_path)) == line
