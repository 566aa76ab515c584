"""Which of a job's files come back, and under which names. The hosts are agents on this machine."""

import contextlib
import glob
import mmap
import os
import random
import threading
import time
from pathlib import Path

import pytest

from hvdctr.cluster import copies, sync
from hvdctr.cluster.fleet import Fleet
from hvdctr.cluster.hosts import LOCAL, Host
from hvdctr.cluster.results import collector, later, names, summary
from hvdctr.cluster.results.records import HostResults, JobResults
from hvdctr.cluster.transport.base import ConnectOptions
from hvdctr.core.errors import HvdctrError
from hvdctr.remote.common import patterns
from hvdctr.remote.host import results, transfer
from tests.harness import needs
from tests.harness.command import hvdctr, output, refused


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def read(folder):
    found = {each.name: folder / each.name for each in transfer.scan(folder) if each.size is not None}
    return {name: path.read_text() for name, path in found.items()}


class Job:
    """A job that has been given its copies. The test plays its ranks, by writing to `on[host]`."""

    def __init__(self, folder, hosts, collect, fleet):
        self.record, self.on, self._fleet, self._agents = JobResults("job", ["true"], str(folder)), {}, fleet, {}
        self.record.collect, self.record.exit_status = collect, 0
        self.record.save()
        files = sync.JobFiles("job", str(folder), collect, copies.Copy(folder, uncounted=collect))
        for name in hosts:
            agent = self._agents[name] = fleet.to_host(LOCAL)
            given = files.put_on(Host(name), agent, has_folder=False)
            agent.call(results.begin, None)
            self.on[name] = Path(given.path("work"))
            self.record.save_host(HostResults(name, *given.place, visible=True))

    def collect(self, *wanted, running=False, to=None):
        def reach(host):
            return self._agents[host.host], results.Place(host.machine, host.path)

        return collector.collect(self.record, reach, wanted or ["."], running, to)

    def end(self):
        self._fleet.drop(LOCAL.label)


@pytest.fixture
def here(tmp_path):
    (tmp_path / "here").mkdir()
    return tmp_path / "here"


@pytest.fixture
def start(here):
    with Fleet(ConnectOptions()) as fleet:
        yield lambda hosts="a", collect=(): Job(here, hosts, list(collect), fleet)


def test_a_file_that_the_job_left_alone_never_comes_back(here, start, home):
    write(here, {"edited": "1", "removed": "1", "touched": "1", "deleted there": "1"})
    job = start()
    write(job.on["a"], {"touched": "1", "__pycache__/x.pyc": ""})
    (job.on["a"] / "deleted there").unlink()
    write(here, {"edited": "2", "touched": "2"})
    (here / "removed").unlink()

    job.collect()
    job.end()

    assert read(here) == {"edited": "2", "touched": "2", "deleted there": "1"}
    assert list((home / "data/results").iterdir()) == []


def test_a_change_that_keeps_the_size_and_the_time_is_seen(here, start):
    write(here, {"weights": "1"})
    job, before = start(), (here / "weights").stat()
    write(job.on["a"], {"weights": "2"})
    os.utime(job.on["a"] / "weights", ns=(before.st_atime_ns, before.st_mtime_ns))

    job.collect()

    assert read(here) == {"weights": "2"}


def test_every_version_is_kept_and_named(here, start):
    write(here, {"notes": "sent", "notes.a": "the user's", "same": "sent"})
    job = start("abc")
    write(here, {"notes": "edited", "new": "made here"})
    for host, text in zip("abc", ("one", "two", "one"), strict=True):
        write(job.on[host], {"notes": text, "new": text, "same": "all agree"})

    a, b, _ = job.collect()

    assert read(here) == {
        "notes": "edited",
        "notes.a": "the user's",
        "notes.a.2": "one",
        "notes.b": "two",
        "notes.c": "one",
        "new": "made here",
        "new.a": "one",
        "new.b": "two",
        "new.c": "one",
        "same": "all agree",
    }
    assert (a.renamed["notes"], b.renamed["new"]) == (f"{here}/notes.a.2", f"{here}/new.b")


def test_links_folders_modes_times_and_odd_names_arrive(here, start):
    write(here, {"run.sh": "true"})
    (here / "latest").symlink_to("1")
    job, odd = start(), ["a b\n$(x)", "\udcff", "~/x", "n" * 255, "x[1]"]
    there = job.on["a"]
    write(there, {"closed/key": "k", "n" * 255: "", **dict.fromkeys(odd, "odd")})
    write(here, {"n" * 255: "taken"})
    (there / "closed/empty").mkdir()
    (there / "latest").unlink()
    (there / "latest").symlink_to("2")
    (there / "away").symlink_to("/nowhere")
    os.mkfifo(there / "pipe")
    for name, mode in (("run.sh", 0o755), ("closed/key", 0o400), ("closed", 0o700)):
        (there / name).chmod(mode)
    os.utime(there / "closed/key", ns=(7, 7))

    job.collect()

    assert [os.readlink(here / name) for name in ("latest", "away")] == ["2", "/nowhere"]
    assert [(here / name).stat().st_mode & 0o777 for name in ("run.sh", "closed/key", "closed")] == [
        0o755,
        0o400,
        0o700,
    ]
    assert ((here / "closed/key").stat().st_mtime_ns, (here / "closed/empty").is_dir()) == (7, True)
    assert [name for name, text in read(here).items() if text == "odd"] == sorted(
        {*odd, "n" * 253 + ".a"} - {"n" * 255}
    )
    assert job.record.pending() == []


def test_a_file_and_a_folder_of_one_name_are_both_kept(here, start):
    job = start()
    write(here, {"out": "a file", "log/1": "in a folder"})
    write(job.on["a"], {"out/1": "in a folder there", "log": "a file there"})

    job.collect()

    assert read(here) == {
        "out": "a file",
        "out.a/1": "in a folder there",
        "log/1": "in a folder",
        "log.a": "a file there",
    }
    assert job.record.pending() == []


def test_nothing_is_written_through_a_link_that_a_job_made(here, start, tmp_path):
    (tmp_path / "outside").mkdir()
    job = start("ab", ["out"])
    (job.on["a"] / "out").symlink_to(tmp_path / "outside")
    write(job.on["b"], {"out/x": "1"})

    job.collect("out")

    assert (read(tmp_path / "outside"), read(here)) == ({}, {"out.b/x": "1"})


def test_the_users_link_to_a_larger_disk_is_followed_both_ways(here, start, tmp_path):
    write(tmp_path / "scratch", {"ckpt": "100"})
    (here / "out").symlink_to(tmp_path / "scratch")
    job = start("a", ["out"])
    assert read(job.on["a"]) == {"out/ckpt": "100"}
    write(job.on["a"], {"out/ckpt": "200"})

    job.collect("out")

    assert (read(tmp_path / "scratch"), (here / "out").is_symlink()) == ({"ckpt": "200"}, True)


@pytest.mark.parametrize("name", ["../x", "work/../../x", "/work/x", "work//x", "given.json", "work/\0"])
def test_a_host_cannot_name_a_file_outside_the_folder(name):
    assert not names.is_sound(name)


@pytest.mark.slow
def test_while_the_job_runs_only_whole_files_take_their_names(here, start):
    job, over = start(), threading.Event()
    there = job.on["a"]
    write(there, {"done": "1", "mapped": "12", "renamed": "whole"})

    def keep_writing():
        while not over.wait(0.05):
            with (there / "appended").open("a") as stream:
                stream.write("more")
            write(there.parent, {"next": "whole"})
            (there.parent / "next").rename(there / "renamed")

    with contextlib.ExitStack() as writing:
        print("half", file=writing.enter_context((there / "open").open("w")), flush=True)
        with (there / "mapped").open("r+b") as stream:
            writing.enter_context(mmap.mmap(stream.fileno(), 0))
        threading.Thread(target=keep_writing).start()
        writing.callback(over.set)
        time.sleep(0.2)

        (outcome,) = job.collect(running=True)

        assert (outcome.unfinished, set(outcome.collected)) == ({"open", "mapped", "appended"}, {"done", "renamed"})
        assert (there / "done").exists()
    time.sleep(0.2)
    expected = read(there)
    job.collect()
    assert read(here) == expected


@pytest.mark.slow
def test_later_versions_replace_earlier_ones_but_not_an_edit(here, start):
    job = start("ab")
    for there in job.on.values():
        write(there, {"ckpt": "1", "notes": "1"})
    job.collect(running=True)
    write(here, {"notes": "edited"})
    write(job.on["a"], {"ckpt": "2", "notes": "2"})

    job.collect()

    assert read(here) == {"ckpt": "2", "ckpt.b": "1", "notes": "edited", "notes.a": "2", "notes.b": "1"}


def test_a_file_that_is_open_here_is_not_replaced(here, start):
    write(here, {"log": "sent"})
    job = start()
    write(job.on["a"], {"log": "there"})

    with (here / "log").open("a") as stream:
        job.collect()
        stream.write(", and more")

    assert read(here) == {"log": "sent, and more", "log.a": "there"}


@pytest.mark.parametrize(("status", "kept"), [(0, {}), (137, {"ckpt.earlier": "a whole one"})])
def test_a_checkpoint_that_a_failed_job_may_have_torn(here, start, status, kept):
    write(here, {"ckpt": "a whole one"})
    job = start()
    job.record.exit_status = status
    write(job.on["a"], {"ckpt": "a wh"})

    job.collect()

    assert read(here) == {"ckpt": "a wh", **kept}


@pytest.mark.parametrize("staged", ["0123", "wrong", "0123456789 and longer"])
def test_what_an_earlier_try_left_is_checked(here, start, staged):
    job = start()
    write(job.on["a"], {"ckpt": "0123456789", "since renamed/x": "y"})
    write(here / ".hvdctr-partial" / f"a-{job.on['a'].parent.name}", {"ckpt": staged, "since renamed": "x"})

    job.collect()

    assert read(here) == {"ckpt": "0123456789", "since renamed/x": "y"}


def test_without_its_list_a_folder_is_kept_whole(here, start):
    write(here, {"code": "1"})
    job = start()
    (job.on["a"].parent / "given.json").write_text("")

    job.end()

    assert read(job.on["a"]) == {"code": "1"}


def test_results_that_have_vanished_are_not_forgotten_in_silence(start):
    job = start()
    write(job.on["a"], {"ckpt": "1"})
    job.collect("nothing")
    job.end()
    job.on["a"].parent.rename(job.on["a"].parents[2] / "moved")

    refused(hvdctr("collect job", status=1), "is no longer there")
    refused(hvdctr("delete job", status=1), "1 file (1 B) on a")
    assert hvdctr("delete job --force").stdout == "deleted job\n"


def test_a_file_may_grow_while_it_is_sent_but_not_change(here):
    def sent_around(mode):
        write(here, {"log": "x" * (3 << 20)})
        chunks = copies.chunks(here / "log", transfer.describe(here / "log"))
        first = next(chunks)
        with (here / "log").open(mode) as stream:
            stream.write("y" * (4 << 20))
        return first + b"".join(chunks)

    assert sent_around("a") == b"x" * (3 << 20)
    with pytest.raises(HvdctrError, match="changed while it was being copied"):
        sent_around("w")


@pytest.mark.parametrize(
    ("collect", "sent"),
    [
        (".", {}),
        ("latest", {"work/runs/7/ckpt": "7"}),
        ("runs/*/ckpt", {"work/runs/7/ckpt": "7", "work/runs/8/ckpt": "8"}),
        ("container-home/r.csv", {"home/r.csv": "1"}),
    ],
)
def test_what_is_to_be_collected_is_sent_though_git_ignores_it(here, start, collect, sent):
    output(needs.program("git"), "init", "-q", here)
    write(here, {".gitignore": "*\n!train.py", "train.py": "", ".env": "secret", "container-home/r.csv": "1"})
    write(here, {"runs/7/ckpt": "7", "runs/8/ckpt": "8"})
    (here / "latest").symlink_to("runs/7")

    found = read(start("a", [collect]).on["a"].parent)

    assert found == {"given.json": found["given.json"], "work/train.py": "", **sent}


@pytest.mark.slow
@pytest.mark.parametrize(("status", "kept"), [(0, {}), (137, {"ckpt.earlier": "a whole one"})])
def test_a_checkpoint_that_is_torn_while_the_job_goes_on(here, start, status, kept):
    write(here, {"ckpt": "a whole one"})
    job = start()
    job.record.exit_status = None
    write(job.on["a"], {"ckpt": "a wh"})
    job.collect(running=True)
    job.record.exit_status = status

    job.collect()

    assert read(here) == {"ckpt": "a wh", **kept}


@pytest.mark.slow
def test_a_look_into_another_folder_changes_nothing_in_the_jobs(here, start, tmp_path):
    job = start()
    write(job.on["a"], {"ckpt": "1"})
    job.collect(running=True)
    write(job.on["a"], {"ckpt": "2"})
    job.collect(running=True, to=tmp_path / "peek")

    job.collect()

    assert read(here) == read(tmp_path / "peek") == {"ckpt": "2"}


def test_the_same_job_twice_gives_the_same_files(here, start):
    for _ in range(2):
        job = start("ab", ["r"])
        for host, there in job.on.items():
            write(there, {"r": host})

        job.collect()

        assert (read(here), job.record.pending()) == ({"r": "a", "r.b": "b"}, [])


def test_a_cache_cannot_be_asked_for():
    refused(hvdctr("launch --dry-run --image x --collect '~/.keras/model.h5' true", status=2), "outside the caches")


def test_random_edits_on_both_sides_lose_nothing(here, start):
    chance, places = random.Random(5), [f"{folder}{name}" for folder in ("", "d/", "d/e/") for name in "xy"]
    for number in range(4):
        write(here, {name: f"sent {number} {name}" for name in chance.sample(places, 3)})
        job, written = start("ab"), []
        for side, folder in {"here": here, **job.on}.items():
            files = {name: f"{side} {number} {name}" for name in chance.sample(places, 3)}
            write(folder, files)
            written += files.values()
        job.collect(chance.choice(places))
        job.end()

        later.collect(job.record, ["."])

        assert set(written) <= set(read(here).values())
        assert summary.kept(job.record) == []


def test_patterns_match_as_the_shells_do(tmp_path):
    chance, parts = random.Random(2), ["a", "b", "ab", "a.h5"]
    leaves = {"/".join(chance.choices(parts, k=3)) for _ in range(25)}
    write(tmp_path / "tree", dict.fromkeys(leaves, ""))
    for _ in range(300):
        pattern = "/".join(chance.choices([*parts, "*", "**", "a*", "?", "[ab]", "*.h5"], k=chance.randint(1, 3)))
        hits = [each.rstrip("/") for each in glob.glob(pattern, root_dir=tmp_path / "tree", recursive=True)]
        expected = {leaf for leaf in leaves if any(f"{leaf}/".startswith(f"{hit}/") for hit in hits)}

        found = {each.name for each in transfer.find(tmp_path / "tree", [pattern]) if not each.is_folder}

        assert found == expected == {leaf for leaf in leaves if patterns.matches(leaf, [pattern])}, pattern
