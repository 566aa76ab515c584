"""The reaper in a Slurm step, where SIGTERM reaches the processes in any order."""

import os
import signal
import subprocess

import pytest

from hvdctr.remote.common import reaper
from hvdctr.remote.common.reaping import reaper_command
from tests.harness.cluster import eventually


@pytest.fixture
def orphaning(tmp_path):
    """A reaper, and the rank that its command has left by exiting as sshd does on SIGTERM."""
    argv = ["sh", "-c", "sleep 600 >/dev/null & echo $$ $!; exit 255"]
    command = reaper_command(tmp_path, "worker", argv=argv, env={"PATH": os.defpath}, cwd="/", patience=600)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        shell, rank = map(int, process.stdout.readline().split())
        eventually(lambda: not os.path.exists(f"/proc/{shell}"))
        yield process, rank
        if process.poll() is None:
            os.kill(rank, signal.SIGKILL)


def test_a_rank_is_spared_though_the_command_has_died_before_the_reapers_own_sigterm(orphaning):
    process, rank = orphaning

    process.terminate()

    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(reaper.SWEEP_SECONDS + 0.5)
    assert reaper.identity(rank)


def test_a_rank_is_ended_if_no_sigterm_follows(orphaning):
    process, rank = orphaning

    assert process.wait(30) == 255
    assert not reaper.identity(rank)
