"""What users are told of where results are kept: in `list`, and at submission."""

import json

import pytest

from hvdctr.cluster.results import records
from hvdctr.cluster.results.records import HostResults, JobResults
from tests.harness.command import hvdctr


def test_a_damaged_or_newer_record_is_named_and_hides_no_other(home):
    for name in ("fine", "damaged", "newer"):
        job = JobResults(name, ["true"], "/", format=records.FORMAT + (name == "newer"), token="0")
        job.save()
        job.save_host(HostResults("a", "a", "/job.1"))
    next((home / "state/results/damaged.0").glob("host-*")).write_text("{")

    done = hvdctr("list --json")

    assert [each["name"] for each in json.loads(done.stdout)["jobs"]] == ["fine"]
    assert ("damaged.0 is damaged" in done.stderr, "newer hvdctr" in done.stderr) == (True, True)


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("k8s --image a.example/b true", True),
        ("k8s --image a.example/b --data in:/in:ro true", True),
        ("k8s --image a.example/b --data out:/out true", False),
        ("k8s --image a.example/b bench allreduce", False),
        ("slurm --image b true", True),
        ("slurm --image b --mount /scratch:ro true", True),
        ("slurm --image b --mount /scratch true", False),
        ("slurm --image b --sync true", False),
    ],
)
def test_a_job_with_nowhere_to_write_is_warned_at_submission(line, warns):
    scheduler, _, rest = line.partition(" ")

    said = hvdctr(f"submit {scheduler} --dry-run {rest}", cwd="/dev/shm").stderr

    assert ("warning: the job has no" in said) == warns
