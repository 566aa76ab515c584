"""The settings of --pip, --requirements, --cache-limit and rerun."""

import random
import re

import pytest

from hvdctr.cluster.packages.request import Request, lines
from hvdctr.core.errors import UsageError
from hvdctr.jobs import history
from hvdctr.settings import values
from tests.harness.command import hvdctr, refused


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


def test_the_packages_that_pip_specs_name():
    specs = "tensorflow-cpu==2.1", " torch[x] >=2", "dist/jaxlib-0.4-py3-none-any.whl", "nvidia-nccl-cu12"

    assert Request(specs).named == ["tensorflow-cpu", "torch", "jaxlib", "nvidia-nccl-cu12"]


@pytest.mark.parametrize("spec", ["", "--index-url=x", "git+https://me:secret@host/repo"])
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
