"""Existing command lines, horovodrun's config file, and job files."""

import random
import shlex

import pytest

from hvdctr.cluster.hosts import Host
from hvdctr.core.errors import HvdctrError
from hvdctr.launch import lifecycle, planning
from hvdctr.launch.spec import Elastic
from hvdctr.settings import flags, keywords, launch_settings, layering, mpirun_flags
from hvdctr.settings.launch_flags import FLAGS

JOB = """\
version: 1
image: cpu
hosts: [a:2, "b:2"]
np: 3
mount:
  - /data:ro
env:
  LEVEL: 3.10
mca:
  pml: ucx
fusion_threshold_mb: 32
sync: yes
collect: out
command: python train.py --name 'a b'
"""
SAME_AS_JOB = (
    "--image cpu -H a:2,b:2 -np 3 --mount /data:ro -x LEVEL=3.10 -mca pml ucx --fusion-threshold-mb 32 --sync "
    "--collect out python train.py --name 'a b'"
)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(line, file=None):
        if file is not None:
            (tmp_path / "file").write_bytes(file.encode())
        given = mpirun_flags.parse(shlex.split(line))
        return lifecycle.located(launch_settings.read(layering.with_files(given)))

    return read


def test_a_job_spec_is_made_without_dns_the_path_or_slurm(monkeypatch):
    for name in ("socket.gethostbyname", "socket.getaddrinfo", "shutil.which", "subprocess.Popen", "os.fork"):
        monkeypatch.setattr(name, None)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "as in a container")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n[1-2]")

    typed = launch_settings.read(flags.parse(FLAGS, ["-np", "2", "-x", "A=1", "true"]))

    assert (typed.hosts, typed.in_place) == ((), False)
    assert typed == keywords.job_spec(["true"], {"np": 2, "env": {"A": 1}})
    assert keywords.job_spec(["true"], {"hosts": "a,b"}).hosts == (Host("a"), Host("b"))


def test_terraforms_secrets_are_not_taken_for_tensorflows_settings(read, monkeypatch):
    for name in ("TF_TOKEN_app_terraform_io", "TF_VAR_password", "TF_CLI_ARGS", "TF_VARIABLE_X", "TF_VAR_asked"):
        monkeypatch.setenv(name, "s3cret")

    passed = read("-x TF_VAR_asked true").env

    assert {name for name, value in passed.items() if value == "s3cret"} == {"TF_VARIABLE_X", "TF_VAR_asked"}


def test_horovodruns_flags_set_horovods_variables(read):
    line = (
        "--mpi --disable-cache --fusion-threshold-mb 0.5 --cycle-time-ms=3.5 --no-hierarchical-allreduce --autotune "
        "--autotune-log-file 'a b.csv' --timeline-filename t.json --no-stall-check "
        "--stall-check-warning-time-seconds 9 --log-level debug --log-without-timestamp "
        "--tcp -x HOROVOD_CYCLE_TIME=7 true"
    )

    assert {name: value for name, value in read(line).env.items() if not name.startswith(("TF_", "UCX_"))} == {
        "HOROVOD_FUSION_THRESHOLD": "524288",
        "HOROVOD_CYCLE_TIME": "7",
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
        "HOROVOD_AUTOTUNE": "1",
        "HOROVOD_AUTOTUNE_LOG": "a b.csv",
        "HOROVOD_TIMELINE": "t.json",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "9",
        "HOROVOD_LOG_LEVEL": "DEBUG",
        "HOROVOD_LOG_HIDE_TIME": "1",
        "NCCL_IB_DISABLE": "1",
    }


def test_horovodruns_config_file_yields_to_flags(read):
    config = "controller: mpi\nparams:\n  cache_capacity: 2\n  cycle_time_ms: 5\nstall_check:\n  enabled: false\n"

    from_file = read(
        "--config-file file --cycle-time-ms 1 true", config + "autotune:\n  log_file: x\n  enabled: null\n"
    )

    assert from_file == read("--cache-capacity 2 --cycle-time-ms 1 --no-stall-check --autotune-log-file x true")


def test_the_users_mca_settings_win_and_none_is_repeated(read, monkeypatch):
    monkeypatch.setenv("OMPI_MCA_coll", "^hcoll")
    line = "-mca btl ^openib -mca btl_tcp_if_exclude lo --mpi-args='-mca pml ucx --report-bindings -bind-to core' true"
    primary = planning.for_dry_run(read(f"-H a,b {line}")).hosts[0]

    argv = primary.start.argv

    pairs = [(argv[at + 1], argv[at + 2]) for at, word in enumerate(argv) if word == "--mca"]
    assert len(dict(pairs)) == len(pairs)
    assert {("btl", "^openib"), ("pml", "ucx"), ("oob_tcp_if_include", "<subnet>")} < set(pairs)
    assert "OMPI_MCA_coll='^hcoll'" in primary.rank_script
    assert dict(pairs)["btl_tcp_if_include"] == "<subnet>"
    assert "btl_tcp_if_exclude" not in dict(pairs)
    assert "--bind-to core" in " ".join(argv)
    assert "--report-bindings" in argv


def test_elastic_settings_from_flags_and_from_a_file(read):
    flags = "--host-discovery-script d --min-num-proc 2 --max-np 8 --slots-per-host 4 --elastic-timeout 9"
    text = "host-discovery-script: d\nmin-np: 2\nmax-np: 8\nslots-per-host: 4\nelastic-timeout: 9\nreset-limit: 0\n"

    job = read(f"{flags} --reset-limit 0 --blacklist-cooldown-range 10 100 true")

    assert (job.launcher, job.gloo, job.elastic) == ("horovodrun", True, Elastic("d", 2, 8, 4, 9, 0, (10, 100)))
    assert read("--job-file file true", text + "blacklist-cooldown-range: [10, 100]") == job


def test_the_controller_of_a_config_file_yields_to_a_flag(read):
    assert read("--config-file file true", "controller: gloo").gloo
    assert read("--config-file file --mpi true", "controller: gloo") == read("true")
    assert read("-H a --jsrun true") == read("-H a true")


def test_mpiruns_way_of_naming_the_port(read):
    assert read("-mca plm_rsh_args '-p 6655 -i key' true") == read("-p 6655 -i key true")


@pytest.mark.parametrize(
    "saved",
    [
        JOB,
        "\ufeff# mine\r\n\r\n" + JOB.replace("\n", "\r\n"),
        JOB.replace("  ", "\t").replace("image", "Image"),
        JOB.replace("python ", "python\N{NO-BREAK SPACE}"),
    ],
    ids=["plain", "windows", "tabs and case", "pasted"],
)
def test_a_job_file_means_what_its_flags_do(read, saved):
    assert read("--job-file file", saved) == read(SAME_AS_JOB)


def test_flags_override_a_job_file(read):
    asked = read("--job-file file -np 1 -H c -x MORE=1 -x LEVEL=4 --no-sync hostname", JOB)

    assert (asked.ranks, asked.command, [host.name for host in asked.hosts]) == (1, ("hostname",), ["c"])
    assert (asked.env["LEVEL"], asked.env["MORE"], asked.own_workers.sync) == ("4", "1", False)
    assert asked.mca["pml"] == "ucx"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("image", "imgae", "line 2: imgae is not a known key; did you mean 'image'"),
        ("np: 3", "np: three", "line 4: np is 'three'"),
        ("np: 3", "np: [3]", "line 4: np takes one value"),
        ("b:2", "b:22:2", "line 3: 'b:22:2' has two numbers"),
        ("/data:ro", "/data:rel", "line 6: '/data:rel' is not a mount"),
        ("LEVEL", "LE-VEL", "line 8: 'LE-VEL' cannot name a variable"),
        ("yes", "maybe", "line 12: sync must be true or false"),
        ("collect: out", "collect: ../out", "line 13: collect is '../out'"),
        ("'a b'", "'a b", "line 14: the command is not one that a shell can read"),
        ("version: 1", "version: 2", "line 1: this hvdctr reads version 1 only"),
    ],
    ids=range(10),
)
def test_a_mistake_in_a_job_file_names_its_line(read, old, new, words):
    with pytest.raises(HvdctrError, match=words):
        read("--job-file file", JOB.replace(old, new))


def test_mangled_job_files_are_read_or_refused(read):
    chance, outcomes = random.Random(15), set()
    for _ in range(400):
        text = list(JOB)
        for _ in range(chance.randint(1, 3)):
            text[chance.randrange(len(text))] = chance.choice([*"\n\t:-[]{}&*|'\"#é ", "", ": ", "\n- "])
        try:
            outcomes.add(bool(read("--job-file file", "".join(text)).command))
        except HvdctrError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--gloo --launcher mpirun true", "Gloo needs horovodrun"),
        ("--gloo --port-range 2000-3000 true", "Gloo cannot be kept to a range of ports"),
        ("--min-np 2 true", "an elastic job needs two hosts or more"),
        ("-H a,b --min-np 2 --mpi true", "an elastic job does not run on MPI"),
        ("-H a,b --min-np 3 -np 2 true", "--min-np is 3, which is more than -np 2"),
        ("-H a,b --min-np 1 --blacklist-cooldown-range 9 1 true", "--blacklist-cooldown-range is '9 1'"),
        ("-H a --host-discovery-script d true", "both a list and a discovery script"),
        ("--mount /data true", "--mount is for workers that launch starts itself"),
        ("-H a --hostfile f true", "both -H and a hostfile"),
        ("--port-range 80-90 true", "--port-range is '80-90'"),
        ("--log-level loud true", "--log-level is 'loud'"),
    ],
)
def test_refusals(read, line, words):
    with pytest.raises(HvdctrError, match=words):
        read(line)


@pytest.mark.parametrize(
    ("typed", "same"),
    [
        ("collect: checkpoints, logs", "collect: [checkpoints, logs]"),
        ("collect: checkpoints,logs", "collect: [checkpoints, logs]"),
        ("env: A=1,B=2", "env: {A: 1, B: 2}"),
        ("env: GPUS=0,1", "env: {GPUS: '0,1'}"),
        ("collect: lr=1,bs=2", "collect: ['lr=1,bs=2']"),
        ("mount: /a, /b:ro", "mount: [/a, '/b:ro']"),
        ("mount: {/a: /b}", "mount: ['/a:/b']"),
        ("hosts: {a: 4, b: }", "hosts: 'a:4,b'"),
        ("hosts:\n  - a: 4\n  - b", "hosts: 'a:4,b'"),
        ("env: A=1, B=2", "env: {A: 1, B: 2}"),
        ("env:\n  - A: 1", "env: {A: 1}"),
        ("env: FLAGS=--a=1 --b=2", "env: {FLAGS: --a=1 --b=2}"),
        ("version: 1.0", "version: 1"),
    ],
)
def test_a_job_file_as_people_type_it(read, typed, same):
    assert read("--image x --job-file file true", typed) == read("--image x --job-file file true", same)


def test_a_huge_list_is_refused_before_all_of_it_is_read(read):
    with pytest.raises(HvdctrError, match="too large"):
        read("--job-file file true", "collect: [" + "a," * 400_000 + "}")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (">\n  python t.py \\\n  --a 1", "python t.py --a 1"),
        ("[python t.py --a 1]", "python t.py --a 1"),
        ("python t.py --url=http://x/?a=1&b=2", "python t.py --url=http://x/?a=1&b=2"),
        ("python t.py --layers (64,64) '(x)'", "python t.py --layers (64,64) (x)"),
    ],
)
def test_a_command_that_needs_no_shell(read, typed, words):
    assert read("--job-file file", f"command: {typed}\n").command == tuple(words.split())
