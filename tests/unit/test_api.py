import os

import pytest

from hvdctr import api
from tests.harness.layers import TestImage, file, layer


def test_an_import_goes_into_the_store_or_a_file(tmp_path, home):
    TestImage([layer(file("a"))]).to_folder(tmp_path / "mine")

    stored, loose = api.import_image(tmp_path / "mine"), api.import_image(tmp_path / "mine", tmp_path / "loose.sqsh")

    assert (stored.name, os.fspath(stored)) == ("mine", str(home / "data/images/mine.sqsh"))
    assert loose.path.read_bytes() == stored.path.read_bytes()
    with pytest.raises(api.HvdctrError, match="already exists"):
        api.import_image(tmp_path / "mine", loose)


@pytest.mark.parametrize(
    ("command", "settings", "words"),
    [
        ("python train.py", {}, "one string"),
        (["true"], {"host": "a"}, "no setting 'host'"),
        (["true"], {"hosts": ["a:2", "b:2"], "np": 5}, "a:2,b:2 has only 4 slots"),
        (["true"], {"mca": ["pml", "ob1"]}, "mca is"),
        (["true"], {"mca": {"orte_tmpdir_base": "$HOME"}}, "holds a quote"),
        (["true"], {"audit": "false"}, "audit is 'false'"),
        (["true"], {"env": {"A": None}}, "None cannot be a value"),
        (["true"], {"hosts": {"a": 2}}, "cannot be a value"),
        (["true"], {"sync": True}, "workers that launch starts itself"),
    ],
)
def test_a_launch_is_refused(command, settings, words):
    with pytest.raises(api.HvdctrError, match=words) as raised:
        api.launch(command, **settings)

    assert (raised.value.exit_status, bool(raised.value.fix)) == (2, True)
