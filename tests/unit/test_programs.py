import errno
import logging
import signal

import pytest

from hvdctr.core import programs
from hvdctr.remote.common import reaper
from tests.harness.cluster import eventually


def test_a_program_gets_its_input_and_gives_its_status():
    assert programs.run(["sh", "-c", "cat; echo no >&2; exit 3"], "a\udcff") == (3, "a\udcff", "no\n")
    assert programs.run(["cat"], timeout=30) == (0, "", "")


def test_nothing_of_a_program_is_logged(caplog):
    with caplog.at_level(logging.DEBUG):
        programs.run(["sh", "-c", "cat # secret"], "secret")

    assert "secret" not in caplog.text


def test_a_program_that_cannot_run(tmp_path):
    (tmp_path / "garbage").write_bytes(b"\0")
    (tmp_path / "garbage").chmod(0o755)

    for name, code in (("absent", errno.ENOENT), ("garbage", errno.ENOEXEC)):
        with pytest.raises(OSError, match=name) as raised:
            programs.run([str(tmp_path / name)])
        assert raised.value.errno == code
    with pytest.raises(TimeoutError):
        programs.run(["sleep", "60"], timeout=0.1)


@pytest.mark.parametrize("terminal", [True, False])
def test_ctrl_c_ends_the_program(tmp_path, terminal):
    script = "echo $$ >pid; sleep 0.5; kill -USR1 $PPID; exec sleep 60"
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)

    with pytest.raises(KeyboardInterrupt):
        programs.run(["sh", "-c", script], cwd=tmp_path, terminal=terminal)

    signal.signal(signal.SIGUSR1, before)
    eventually(lambda: not reaper.identity(int((tmp_path / "pid").read_text())), 5)
