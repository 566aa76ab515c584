"""Reading from an image what `docker run` would do before its command."""

import pytest

from hvdctr import api
from hvdctr.images import startup
from hvdctr.images.store import LocalImage
from hvdctr.remote.squashfs.reader import Image
from tests.harness.layers import TestImage, file, folder, layer


@pytest.fixture
def survey(tmp_path):
    def survey(config, *entries):
        path = api.import_image(TestImage([layer(*entries)], config).to_folder(tmp_path / "image")).path
        with Image(str(path)) as image:
            return startup.survey(image, LocalImage.at(path).info.config)

    return survey


@pytest.mark.parametrize(
    ("entrypoint", "script", "fate"),
    [
        (["/start"], '. /opt/venv/bin/activate\nexec "$@"', "run"),
        (["./start"], 'if [ $# = 0 ]; then bash; else "${@}"; fi', "run"),
        (["tini", "-g", "--", "start"], 'exec conda run --no-capture-output -n lab "$@"', "run"),
        (["bash", "/start"], "setup && $@", "run"),
        (["conda", "run", "-n", "lab"], "", "run"),
        (["/bin/bash", "-l", "-c"], "", "run"),
        (["bash", "-c", 'source /env; exec "$@"', "--"], "", "run"),
        (["bash", "-c", 'source activate tf && exec "$0" "$@"'], "", "run"),
        (["/start"], '. /venv/bin/activate\nexec /inner "$@"', "run"),
        (["/start"], 'exec setpriv --reuid=1 "$@"', "run"),
        (["/start"], 'main() {\n\tFOO=1 exec  "$@"\n}\nmain "$@"', "run"),
        (["/start"], 'case $1 in\n  *) exec "$@" ;;\nesac', "run"),
        (["/start"], 'exec python app.py "$@"', "skipped"),
        (["/start"], 'exec python app.py \\\n  --out /x \\\n  "$@"', "skipped"),
        (["/start"], 'ARGS=("$@")\npython app.py "${ARGS[@]}"', "skipped"),
        (["/start"], 'exec python app.py --n $(nproc) "$@"', "skipped"),
        (["/start"], 'run() { echo; "$@"; }\nrun python app.py', "skipped"),
        (["/start"], 'exec /start "$@"', "skipped"),
        (["uv", "run", "--frozen", "app.py"], "", "skipped"),
        (["/start"], 'echo "$@"\n# exec "$@"', "skipped"),
        (["conda", "run", "-n", "lab", "python", "app.py"], "", "skipped"),
        (["tini", "--", "python", "app.py"], "", "skipped"),
        (["/bin/sh", "-c", "python app.py"], "", "skipped"),
        (["/bin/bash"], "", "nothing"),
        ([], "", "nothing"),
    ],
)
def test_only_an_entrypoint_that_wraps_a_command_is_run(survey, entrypoint, script, fate):
    text = f"#!/bin/bash\n{script}\n".encode()

    scripts = {"start": text, "bin/start": text, "inner": b'#!/bin/sh\nexec "$@"\n'}

    found = survey({"Entrypoint": entrypoint}, *(file(name, each, mode=0o755) for name, each in scripts.items()))

    assert ("run" if found.wrapper else "skipped" if found.skipped else "nothing") == fate


def test_the_home_of_the_images_user(survey):
    small, large = ".bashrc .ssh/id .cache/pip/x .local/bin/tool out/x notes", ".cache/models/a.h5 .local/lib/x data/x"
    files = [file(f"home/app/{name}") for name in small.split()]
    files += [file(f"home/app/{name}", bytes(2 << 20)) for name in large.split()]

    found = survey({"User": "7:7"}, file("etc/passwd", b"app:x:7:7::/home/app:/bin/sh\n"), *files)

    assert (found.home, found.has_closed_files) == ("/home/app", False)
    assert sorted(found.home_copies) == [".local/bin", "notes", "out"]
    assert sorted(found.home_links) == [".cache/models/a.h5", ".local/lib/x", "data"]


@pytest.mark.parametrize(("name", "closed"), [("miniconda/bin/python", True), (".bashrc", False)])
def test_a_closed_folder_counts_only_if_it_holds_something(survey, name, closed):
    config = {"Env": ["PATH=/root/miniconda/bin:/bin"]}

    assert survey(config, folder("root", 0o700), file(f"root/{name}")).has_closed_files == closed
