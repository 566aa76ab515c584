"""Grace, restarts and `stop`, with jobs on this machine. tests/cluster has those on other hosts."""

import json
import os
import signal
import subprocess
import sys

import pytest

from hvdctr import api
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.monitor import restarts
from hvdctr.remote.monitor.restarts import Attempt, Restarts, Symptom
from hvdctr.remote.pod import ending
from tests.harness.cluster import eventually
from tests.harness.command import HVDCTR, hvdctr, refused
from tests.harness.images import DATA

HERE = "launch --runtime none --launcher torch -np 2"
SAVING = f"{sys.executable} {DATA}/saving.py"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def start():
    """Gives a job's process once both ranks are up."""
    processes = []

    def start(line, *more):
        argv, pipe = [*HVDCTR, *f"{HERE} {line}".split(), *more], subprocess.PIPE
        processes.append(job := subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True))
        assert ["up" in job.stdout.readline() for _ in range(2)] == [True, True]
        return job

    yield start
    for each in processes:
        each.terminate()
        each.communicate()


def attempts(name):
    return json.loads(hvdctr(f"get {name} --json").stdout)["attempts"]


@slow
@pytest.mark.parametrize(
    "wrapper", ["exec {}", "{}; echo went on", "{} | cat", "trap 'echo trapped' TERM; {}", "timeout --foreground 99 {}"]
)
def test_the_program_gets_one_sigterm_and_its_helpers_none(start, tmp_path, wrapper):
    job = start("--max-restarts 3 sh -c", wrapper.format(f"{SAVING} 0.5"))

    job.terminate()

    shown = job.stdout.read()
    assert (job.wait(), shown.count("saved"), "went on" in shown, "up" in shown) == (143, 2, False, False)
    assert [(tmp_path / f"saved-{rank}").read_text() for rank in (0, 1)] == ["begun\nafter 1 SIGTERM\n"] * 2


@slow
def test_a_data_loader_lives_until_its_rank_has_saved(start):
    script = """if 1:
        import multiprocessing, signal, time
        loader = multiprocessing.get_context("fork").Process(target=time.sleep, args=(99,))
        loader.start()
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.3), print(loader.is_alive()), signal.raise_signal(9)))
        print("up")
        time.sleep(99)
    """
    job = start(f"--grace 99 {sys.executable} -c", script)

    job.terminate()

    assert sorted(job.communicate(timeout=60)[0].splitlines()) == ["[0] True", "[1] True"]


@slow
def test_a_second_ctrl_c_cuts_the_grace_short_and_a_second_sigterm_does_not(start, tmp_path):
    job = start(f"--grace 600 {SAVING} 600")

    job.send_signal(signal.SIGINT)
    assert "Ctrl-C again" in job.stderr.readline()
    job.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        job.wait(0.5)
    job.send_signal(signal.SIGINT)

    assert (job.wait(60), (tmp_path / "saved-0").read_text()) == (130, "begun\n")
    assert "rank 0 did not end after SIGTERM" in job.stderr.read()


@slow
def test_user_signals_reach_the_processes_that_handle_them(start):
    job = start("sh -c", f"{SAVING} 0 | cat")

    for number in (signal.SIGUSR1, signal.SIGUSR2):
        job.send_signal(number)
        assert sorted(job.stdout.readline() for _ in range(2)) == [f"[{rank}] heard {number:d}\n" for rank in (0, 1)]

    assert job.poll() is None


@slow
def test_ranks_save_when_another_fails_and_when_the_supervisor_is_killed(start, tmp_path, home):
    job = start("sh -c", f"[ $RANK = 0 ] && exec {SAVING} 1.5; echo up; until [ -e go ]; do sleep 0.1; done; exit 7")
    (tmp_path / "go").touch()
    assert (job.wait(60), (tmp_path / "saved-0").read_text()) == (7, "begun\nafter 1 SIGTERM\n")

    (tmp_path / "saved-0").unlink()
    start(f"{SAVING} 4")
    os.kill(int(next(home.glob("state/running/*/pulse")).read_text().split()[1]), signal.SIGKILL)
    eventually(lambda: (tmp_path / "saved-0").exists() and "after 1" in (tmp_path / "saved-0").read_text())


@slow
def test_each_attempt_is_numbered_recorded_and_keeps_its_output(tmp_path):
    script = """echo $HVDCTR_ATTEMPT $TORCHELASTIC_RESTART_COUNT; touch up-$HVDCTR_ATTEMPT-$RANK
        case $HVDCTR_ATTEMPT$RANK in 11) until [ -e up-1-0 ]; do sleep 0.1; done; kill -9 $$;; 3?) exit;; esac
        exec sleep 99"""

    done = hvdctr(f"{HERE} --name mine --max-restarts 2 --progress-timeout 3 --output-filename out sh -c", script)

    assert (tmp_path / "out/rank.0/stdout").read_text() == "1 0\n2 1\n3 2\n"
    assert done.stderr.count("has failed, and the job is run again") == 2
    killed, hung, last = attempts("mine")
    assert (killed["cause"], last["cause"]) == ("localhost: rank 1 was killed by SIGKILL", None)
    assert ("had been still" in hung["cause"], hung["lost_seconds"] >= 3, last["lost_seconds"]) == (True, True, 0)
    assert "rank 1 was killed by SIGKILL" in hvdctr("get mine").stdout


@slow
def test_a_rank_that_another_tells_to_end_may_still_succeed():
    assert hvdctr(f"{HERE} sh -c", "kill -TERM $PPID; echo done", timeout=60).stdout.count("done") == 2


@slow
def test_a_typo_is_tried_twice_and_other_errors_as_often_as_allowed():
    done = hvdctr(f"{HERE} --max-restarts 9 {sys.executable} -c", "print('tried'); typo", status=1)

    assert done.stdout.count("[0] tried") == 2
    refused(done, "had the same error within", "NameError")
    with pytest.raises(HvdctrError, match="exited with status 3"):
        api.launch(["sh", "-c", "exit $HVDCTR_ATTEMPT"], runtime="none", launcher="torch", max_restarts=2, grace=1)


@slow
@pytest.mark.parametrize("name", ["--name mine", ""])
def test_stop_gives_the_grace_and_never_restarts(start, tmp_path, name):
    refused(hvdctr("stop", status=1), "no running job")
    job = start(f"{name} --max-restarts 3 {SAVING} 0.5")

    assert hvdctr("stop").stdout.startswith("stopped ")

    assert ((tmp_path / "saved-0").read_text(), job.wait(30)) == ("begun\nafter 1 SIGTERM\n", 143)
    if name:
        assert ([each["cause"] for each in attempts("mine")], hvdctr("logs mine").stdout.count("saved")) == (
            ["it was stopped"],
            2,
        )
        assert "its status is stopped" in hvdctr("stop mine").stderr


@slow
def test_a_finished_jobs_name_is_used_again(start):
    for word in ("first", "second", "third"):
        hvdctr(f"{HERE} --name mine echo {word}")
    refused(hvdctr(f"{HERE} --name mine nosuch", status=1), "mine-old3 is called mine again")

    assert [hvdctr(f"logs {name} --rank 0").stdout for name in ("mine-old1", "mine-old2", "mine")] == [
        f"[0] {word}\n" for word in ("first", "second", "third")
    ]
    assert "[0] first" in hvdctr("rerun mine-old1").stdout
    start(f"--name mine {SAVING} 0")
    refused(hvdctr(f"{HERE} --name mine true", status=1), "hvdctr stop mine")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("launch -H a --spare b", "add --max-restarts"),
        ("launch -H a,b --spare B --max-restarts 1", "both a host and a spare"),
        ("launch -H a,b --min-np 1 --spare c --max-restarts 1", "elastic job has no spares"),
        ("launch --grace -1", "--grace"),
        ("submit slurm --image x --spare c", "cannot have --spare"),
        ("submit k8s --image r.example/x --retry 1 --max-restarts 1", "leave out --retry"),
    ],
)
def test_what_cannot_work_is_refused(line, words):
    refused(hvdctr(f"{line} --dry-run true", status=2), words)


def test_the_flags_in_a_batch_script_and_in_manifests():
    def script(line):
        return hvdctr(f"submit slurm --image x --dry-run {line} true").stdout

    assert "#SBATCH --requeue\n#SBATCH --signal=B:URG@150\n" in script("--grace 120 --max-restarts 2")
    assert "#SBATCH --signal=RB:USR1@90\n" in script("--signal R:USR1@90")
    assert "--signal" not in script("")
    for limit, is_short in (("3", True), ("3:31", False), ("0:03:00", True), ("1:00:00", False), ("0-1", False)):
        said = hvdctr(f"submit slurm --image x --dry-run --grace 120 --time {limit} true").stderr
        assert ("as soon as it starts" in said) == is_short
    manifests = hvdctr("submit k8s --image r.example/x --workers 2 --grace 100 --max-restarts 5 --dry-run true").stdout
    assert ("terminationGracePeriodSeconds: 120" in manifests, "backoffLimitPerIndex: 8" in manifests) == (True, True)


def failed(record, symptom, seconds=1, **how):
    record.begin(["a", "b"])
    record.attempts[-1] = record.attempts[-1]._replace(started=record.attempts[-1].started - seconds)
    record.end("cause")
    suspect = record.suspect(symptom)
    record.allow(HvdctrError("cause"), symptom, **how)
    return suspect


def test_only_an_early_error_that_comes_twice_in_a_row_ends_the_restarts():
    record, error = Restarts(99, None), Symptom("a rank raised X", ["a", "b"])
    for symptom, seconds in ((error, 1), (None, 1), (None, 1), (error, 1), (error, 600), (error, 1)):
        assert failed(record, symptom, seconds) is None
    with pytest.raises(HvdctrError):
        failed(record, error)


def test_a_host_that_alone_has_an_error_twice_is_suspected():
    record, error = Restarts(99, None), Symptom("a rank raised CUDA error", ["b"])

    assert [failed(record, error, on_other_hosts=True) for _ in range(2)] == [None, "b"]


def test_stored_attempts_open_and_damaged_ones_count_as_none():
    stored = (DATA / "stored/attempts-1.json").read_bytes()

    assert [each["lost_seconds"] for each in restarts.described(restarts.parse(stored))] == [22.5, 0]
    assert all(restarts.parse(stored[:size]) == [] for size in range(len(stored.strip())))
    assert restarts.parse(restarts.dump([Attempt(1, ["é"], 0)])) == [Attempt(1, ["é"], 0)]
    assert ending.read_message("why\nhvdctr-attempts:?") == ("why", [])
