"""Looking into jobs on this machine. tests/cluster has those on other hosts."""

import json
import os
import random
import signal
import subprocess
import sys
import threading

import pytest

from hvdctr.launch.inside import running
from hvdctr.remote.common import proc
from hvdctr.remote.common.reaper import descendants
from tests.harness import needs, terminal
from tests.harness.cluster import eventually
from tests.harness.command import HVDCTR, hvdctr, refused
from tests.unit.test_dashboard import MARKUP, served

pytestmark = pytest.mark.slow
HERE = "launch --runtime none --launcher torch"
SCRIPT = f"""\
import os, signal, threading, time
for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGPROF, signal.SIGQUIT):
    signal.signal(number, lambda *_: os._exit(9))
def barrier():
    threading.Event().wait()
def load():
    os.read(os.pipe()[0], 1)  # {MARKUP}\x1b[2J
print("up")
load() if os.environ["RANK"] == "2" else barrier()
"""


@pytest.fixture
def start(tmp_path):
    """Starts a job in the foreground, and gives its process once three ranks have printed a line."""
    processes = []

    def start(line="", script=SCRIPT, **options):
        (tmp_path / "train.py").write_text(script)
        argv = [*HVDCTR, *f"{HERE} -np 3 {line}".split(), sys.executable, "train.py"]
        options.setdefault("stdin", subprocess.DEVNULL)
        processes.append(subprocess.Popen(argv, stdout=subprocess.PIPE, text=True, cwd=tmp_path, **options))
        assert all(processes[-1].stdout.readline() for _ in range(3))
        return processes[-1]

    yield start
    for each in processes:
        each.terminate()
        each.communicate()
    eventually(lambda: not running.load_all())


def test_stacks_of_a_job_without_a_name(start, home):
    refused(hvdctr("stacks", status=1), "no running job")
    job = start()

    odd, rest = eventually(lambda: len(found := json.loads(hvdctr("stacks --json").stdout)["groups"]) == 2 and found)

    assert [(each["ranks"], each["odd"]) for each in (odd, rest)] == [([2], True), ([0, 1], False)]
    assert [(each["line"], each["function"]) for each in odd["frames"]] == [(9, "<module>"), (7, "load")]
    text = hvdctr("stacks").stdout
    assert text.startswith("rank 2 on localhost:\n")
    assert f"    os.read(os.pipe()[0], 1)  # {MARKUP}\\x1b[2J\n" in text
    assert job.poll() is None
    (entry,) = running.load_all()
    assert not os.stat(os.path.dirname(entry.socket)).st_mode & 0o077
    start("--name other")
    refused(hvdctr("top", status=2), entry.name, "other")
    assert hvdctr(f"exec --job {entry.name} --rank 1 printenv RANK").stdout == "1\n"


def test_a_killed_controller_is_forgotten(start, home):
    start()
    (pulse,) = home.glob("state/running/*/pulse")

    os.kill(int(pulse.read_text().split()[1]), signal.SIGKILL)

    eventually(lambda: "no running job" in hvdctr("stacks", status=1).stderr)
    assert [*home.glob("state/running/*"), *home.glob("run/*/*.socket")] == []


def test_top_marks_the_rank_that_the_others_wait_for(start):
    script = (
        "import os, time\ndef barrier(): time.sleep(99)\nheld = b'.' * (80 << 20) if os.environ['RANK'] == '1' else 0\n"
    )
    start(script=script + "print()\nwhile held: pass\ntime.sleep(99)  # barrier()")

    rows = json.loads(hvdctr("top --json").stdout)["ranks"]

    assert [(each["rank"], each["host"], each["straggler"]) for each in rows] == [
        (rank, "localhost", rank == 1) for rank in range(3)
    ]
    assert [(each["cpu_percent"] > 5, each["memory_bytes"] > 80 << 20) for each in rows] == [
        (rank == 1, rank == 1) for rank in range(3)
    ]
    with terminal.running([*HVDCTR, "top"]) as user:
        for _ in range(2):
            assert "train.py:6" in user.expect("straggler")
        user.type("\3")
        assert user.process.wait(30) == 130


def test_exec_passes_bytes_and_the_status(start, tmp_path):
    job = start("-x WORD=given")
    data = random.Random(1).randbytes(5 << 20)

    done = subprocess.run(
        [*HVDCTR, "exec", "sh", "-c", "cat; echo $WORD $RANK; pwd >&2; exit 7"], input=data, capture_output=True
    )

    assert (done.returncode, done.stdout == data + b"given 0\n", done.stderr) == (7, True, f"{tmp_path}\n".encode())
    assert "cannot run nosuch" in hvdctr("exec nosuch -l", status=127, input="").stderr
    refused(hvdctr("exec --rank 3 true", status=2), "ranks 0-2 on localhost")
    refused(hvdctr("exec --host elsewhere true", status=2), "elsewhere")
    refused(hvdctr("attach", status=1, input="x"), "--stdin")
    argv = [*HVDCTR, "exec", "sh", "-c", "echo $$; exec sleep 99"]
    for victim in ("the client", "the job"):
        with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as client:
            pid = int(client.stdout.readline())
            client.kill() if victim == "the client" else job.terminate()
            eventually(lambda pid=pid: not os.path.exists(f"/proc/{pid}"))
            assert client.wait(30)


def test_a_shell_has_a_real_terminal(start):
    job = start()

    with terminal.running([*HVDCTR, "shell", "--rank", "2"]) as user:
        user.type("PS1=ready$RANK:; echo rank=$RANK; echo size=$(stty size); cat -n\r")
        assert "rank=2" in user.expect("size=30 150")
        user.type("running\n")
        user.expect("1\trunning")
        user.type("\3")
        user.expect("ready2:")  # a shell drops what is typed while it is being interrupted
        user.resize(40, 100)
        user.type("until stty size | grep 40; do sleep 0.1; done; exit 5\r")
        user.expect("40 100")

        assert (user.process.wait(30), user.echoes, job.poll()) == (5, True, None)


def test_piped_input():
    reads = f"{HERE} -np 2 {{}} wc -c"

    assert sorted(hvdctr(reads.format("--stdin"), input="x" * 3_000_000).stdout.splitlines()) == [
        "[0] 3000000",
        "[1] 0",
    ]
    assert hvdctr(f"{HERE} --stdin true", input="x" * 3_000_000).stderr == ""
    assert hvdctr(reads.format(""), input="x").stderr.count("--stdin") == 1
    assert hvdctr(reads.format(""), input="").stderr == ""
    assert "hvdctr shell" in hvdctr(f"{HERE} bash", input="").stderr
    assert hvdctr(f"{HERE} --stdin 0 -np 1 cat", input="x\n").stdout == "[0] x\n"
    refused(hvdctr("launch --stdin all cat", status=2), "rank 0")


def test_input_for_a_silent_host_waits(start):
    script = "import os, sys\nprint()\nprint(len(sys.stdin.read()))"
    job = start("--stdin --host-timeout 4", script, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
    eventually(lambda: "0" in hvdctr("exec --rank 0 printenv RANK", input="").stdout)
    (agent,) = (each for each in descendants(job.pid) if b"hvdctr-agent" in proc.read(each, "cmdline"))
    os.kill(agent, signal.SIGSTOP)
    threading.Thread(target=lambda: (job.stdin.write("x" * 3_000_000), job.stdin.close()), daemon=True).start()

    try:
        assert "not heard for 4 s" in job.stderr.readline()
    finally:
        os.kill(agent, signal.SIGCONT)

    assert "[0] 3000000" in job.stdout.read()
    job.stdin = None


def test_a_breakpoint():
    line = [*HVDCTR, *HERE.split(), "-np", "2", sys.executable, "-c", "x = 6\nbreakpoint()\nprint('went on', x)"]
    done = subprocess.run(line, capture_output=True, text=True, input="")
    assert done.stderr.count("--stdin") == 1, done.stderr

    with terminal.running([*line[:4], "--stdin", *line[4:]]) as user:
        user.expect("(Pdb) ")
        user.type("x *= 7\rc\r")
        user.expect("went on 42")

        assert user.process.wait(30) == 0


def test_attaching_to_a_detached_job():
    hvdctr(f"{HERE} --name asks --detach --stdin", sys.executable, "-c", "print(input('name? '), input())", input="")

    with terminal.running([*HVDCTR, "attach"]) as user:
        user.expect("name? ")
        user.type("one\r")
        user.expect("one")
        eventually(lambda: "name?" in hvdctr("logs asks").stdout)
        user.type("\3")
        assert user.process.wait(30) == 130

    assert "one two" in hvdctr("attach asks", input="two\n").stdout


def test_a_hang_is_reported_and_then_ended(start):
    job = start("--name hung --progress-timeout 12", stderr=subprocess.PIPE)
    place = "rank 2 on localhost is at "

    warning = job.stderr.readline()

    assert warning.startswith(f"warning: every rank has been still for over 6 s: {place}")
    assert "train.py:7, in load; ranks 0-1 on localhost wait at " in warning
    assert place in json.loads(hvdctr("get hung --json").stdout)["hang"]
    assert "| ranks 0-1 on localhost:" in job.stderr.read()
    assert job.wait() == 1
    assert f"still for 12 s: {place}" in json.loads(hvdctr("get hung --json").stdout)["error"]


def test_a_quiet_job_is_left_alone():
    code = "import time\nfor step in range(16): time.sleep(0.5)"

    assert hvdctr(f"{HERE} -np 2 --progress-timeout 4", sys.executable, "-c", code, input="").stderr == ""


def test_the_dashboard_shows_top_and_stacks(start):
    from playwright.sync_api import expect, sync_playwright

    chromium = needs.program("chromium")
    start()
    with served("dashboard") as url, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium, args=["--no-proxy-server"]).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(url)

        page.get_by_role("tab", name="Top").click()
        expect(page.locator("#usage tr")).to_have_count(3, timeout=30_000)
        expect(page.locator("#usage tr").last).to_contain_text("train.py:7 load")
        page.get_by_role("tab", name="Stacks").click()
        expect(page.locator("#stacks")).to_contain_text(MARKUP, timeout=30_000)

        assert page.locator("#stacks").inner_text().startswith("rank 2 on localhost:")
        expect(page.locator("main img, main b, #top:visible")).to_have_count(0)
        assert errors == []
