"""Lines that were written for mpirun, horovodrun, sbatch and Arena."""

import json
import os
import re
import shlex

import pytest
import yaml

from hvdctr.core.errors import UsageError
from hvdctr.jobs.schedulers.k8s import manifests
from hvdctr.jobs.schedulers.slurm import batch
from hvdctr.launch import lifecycle, placement, planning
from hvdctr.launch.launchers import mpirun_options
from hvdctr.settings import launch_settings, mpirun_flags
from hvdctr.settings.submit import k8s, slurm
from tests.harness import needs
from tests.harness.command import hvdctr, output
from tests.harness.images import DATA

PARSERS = {
    "mpirun4": mpirun_flags.parse,
    "mpirun5": mpirun_flags.parse,
    "horovodrun": mpirun_flags.parse,
    "sbatch": slurm.parse,
    "arena": lambda words: k8s.parse(["--image=x", *words]),
}


def options_of(program):
    lines = (DATA / f"options/{program}.txt").read_text().splitlines()
    return {line.split()[0]: line.count(" _") for line in lines if not line.startswith("#")}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "2").write_text("params: {}")
    (tmp_path / "bare").write_text("a\nb\n")
    return tmp_path


def plan(line):
    return planning.for_dry_run(lifecycle.located(launch_settings.read(mpirun_flags.parse(shlex.split(line)))))


def script(line):
    """The batch script's directives after those that every job has, and the words of its command."""
    head, _, body = batch.script(slurm.request(slurm.parse(shlex.split(f"--image x {line}"))), {}).partition("\n\n")
    return " ".join(head.replace("#SBATCH ", "").splitlines()[5:]), shlex.split(body.replace("\\\n", ""))


def pod_request(line):
    return k8s.request(k8s.unwrapped(k8s.parse(shlex.split(f"--image x {line}"))))


@pytest.mark.parametrize("program", PARSERS)
def test_every_upstream_option_is_taken_or_refused_by_name(program, capsys):
    options, wrong = options_of(program), {}
    for option, values in options.items():
        try:
            command = PARSERS[program]([option, *["2"] * values, "python", "train.py"]).command
        except UsageError as error:
            is_named = option in error.fact or (len(option) == 2 and "sbatch's --" in error.fact)
            if "there is no option" in error.fact or not is_named or not error.fix:
                wrong[option] = error.fact
        else:
            if command != ("python", "train.py") or "is not known" in capsys.readouterr().err:
                wrong[option] = command
    assert len(options) > 50
    assert wrong == {}


def test_the_list_has_all_options_of_the_installed_sbatch(folder):
    (folder / "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")
    said = output(needs.program("sbatch"), "--help", env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")})

    listed = set(re.findall(r"(?m)^ {2,6}(?:-\w,? +)?(--[a-z-]+)", said))

    assert len(listed) > 50
    assert listed <= options_of("sbatch").keys()


@pytest.mark.parametrize("major", [4, 5])
def test_what_is_passed_on_is_an_option_of_that_mpirun(major):
    theirs = {name.lstrip("-"): values for name, values in options_of(f"mpirun{major}").items()}

    passed = {name: each.values for name, each in mpirun_options.PASSED_ON.items() if each.only_in in (None, major)}

    assert passed.items() <= theirs.items()


def test_an_option_of_the_other_open_mpi_is_left_out_with_a_warning(capsys):
    words = ("-d", "--display", "map", "--timeout", "9", "--own", "q")

    assert mpirun_options.for_version(words, 4) == ("-d", "--timeout", "9", "--own", "q")
    assert mpirun_options.for_version(words, 5) == words[1:]
    assert "-d is left out: it is Open MPI 4's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("-np 8 -H a:2,b:2 --oversubscribe", "0123 4567"),
        ("-np 7 -H a:1,b:3 --map-by :OVERSUBSCRIBE", "012 3456"),
        ("-np 4 -H a:1,b:1 -mca rmaps_base_oversubscribe 1", "01 23"),
        ("-np 3 -H a:2,b:2 --mpi-args=--oversubscribe", "01 2"),
        ("-N 2 -H a:4,b:4", "01 23"),
        ("-N 2 -H a:4,b:4 --gloo", "01 23"),
        ("-npernode 3 -H a:1,b:1 -oversubscribe", "012 345"),
        ("-pernode --H a:4,b:4", "0 1"),
        ("--hostfile bare --map-by ppr:2:node", "01 23"),
        ("-f bare -ppn 2 -c 3", "01 2"),
        ("--hostfile bare -np 5", "012 34"),
        ("-np 4 -H a:3,b:3", "012 3"),
        ("-np 4 -H a:3,b:3 -bynode", "02 13"),
        ("-np 4 -H a:3,b:3 --rank-by node", "023 1"),
        ("-np 4 -H a:3,b:3 --map-by node --rank-by slot", "01 23"),
    ],
)
def test_where_the_ranks_run(line, ranks):
    hosts = plan(f"{line} true").topology.hosts

    assert " ".join("".join(map(str, each.placement.ranks)) for each in hosts) == ranks


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--report-bindings -d -timeout 5", "--report-bindings -d --timeout 5 /bin/sh"),
        ("-bind-to-core --mapby socket", "--bind-to core --map-by socket"),
        ("-cpus-per-proc 4", "--bind-to core --map-by slot:PE=4"),
        ("--map-by node --cpus-per-rank 2", "--bind-to core --map-by node:PE=2"),
        ("--mpi-args=--do-not-launch", "--do-not-launch"),
        ("-N 2 --map-by socket:PE=4", "--bind-to core --map-by ppr:2:node:PE=4"),
        ("-np 4 -npersocket 2", "--map-by ppr:2:socket"),
        ("-gmca pml ucx --prefix /opt/mpi", "--mca pml ucx"),
        ("--mpi-args='--cpu-set 0 -npernode 2'", "--cpu-set 0 /bin/sh"),
    ],
)
def test_what_mpirun_is_given(line, words):
    argv = plan(f"{line} true").hosts[0].start.argv

    assert words in " ".join(argv)
    assert "/opt/mpi" not in argv


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-np 1 python chief.py : -np 3 python worker.py", "several programs"),
        ("-N 4 -H a:2,b:4 true", "a is to run 4 ranks, but has only 2 slots"),
        ("-N 2 -np 5 -H a,b true", "only 4 slots"),
        ("-N 2 --map-by ppr:1:socket true", "both -N 2 and --map-by"),
        ("--map-by nodes true", "--map-by is 'nodes'"),
        ("--map-by ppr:node true", "--map-by is 'ppr:node'"),
        ("--map-by ppr:2:banana true", "--map-by is"),
        ("--map-by slot:banana true", "--map-by is"),
        ("--bind-to slot true", "--bind-to is 'slot'"),
        ("--bind-to cpu0 true", "--bind-to is 'cpu0'"),
        ("-H a,b --min-np 2 -N 2 true", "an elastic job uses every slot"),
        ("--rankfile r true", "mpirun's --rankfile cannot be used"),
    ],
)
def test_launch_lines_that_are_refused(line, words):
    with pytest.raises(UsageError, match=words):
        plan(line)


def test_mca_parameters_that_stand_for_options():
    line = "-mca mca_base_env_list 'A=1;TOKEN=s3cret' -mca orte_default_hostfile bare -mca plm_rsh_agent 'ssh -p 2222'"

    made = plan(f"{line} true")

    assert (made.job.env["TOKEN"], made.job.port, len(made.hosts)) == ("s3cret", 2222, 2)
    assert "s3cret" not in " ".join(made.hosts[0].start.argv)


def test_what_sbatch_exports_reaches_the_ranks():
    assert "--env=FOO" in script("--export=ALL,FOO=1 true")[1]


def test_an_allocations_processors_give_no_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setenv("LSB_MCPU_HOSTS", "a 32 b 2")
    job = plan("true").job

    assert placement.slots_of(job, job.hosts, [4, 4]) == [("a", 4), ("b", 2)]
    assert placement.slots_of(job, job.hosts, [0, 0]) == [("a", 32), ("b", 2)]


def test_v_before_a_command_is_mpiruns():
    assert plan("-v -np 1 true").job.verbose
    assert hvdctr("launch -v").stdout.startswith("hvdctr ")


def test_the_shells_variables(folder, monkeypatch, capsys):
    shell = {"OMP_NUM_THREADS": "2", "MKL_HOME": "/site", "MY_A": "1", "MY_B": "2", "TOKEN": "s3cret"}
    shell["PYTHONPATH"] = f"{folder}/src:lib:/site/python:{folder}/.venv/lib/site-packages"
    for name, value in shell.items():
        monkeypatch.setenv(name, value)

    job = plan("-x UNSET_NAME -x MY_* true").job

    assert job.env.keys() & {*shell, "UNSET_NAME"} == {"OMP_NUM_THREADS", "MY_A", "MY_B"}
    assert job.python_path == (f"{folder}/src", f"{folder}/lib")
    assert "warning: UNSET_NAME is not set here" in capsys.readouterr().err


def test_a_forgotten_image_is_named_first():
    said = hvdctr("launch -H a,b python train.py", status=1).stderr

    assert said.startswith("error: no --image is named")


@pytest.mark.parametrize(
    ("line", "directives"),
    [
        (
            "-N 2 -c 4 -p gpu -t 10 --gpus v100:4",
            "--nodes=2 --ntasks-per-node=1 --cpus-per-task=4 --partition=gpu --time=10 --gpus=v100:4",
        ),
        ("-N2 -pgpu --part=big -G 4", "--nodes=2 --ntasks-per-node=1 --partition=gpu --partition=big --gpus=4"),
        ("--nodes 64 --gpus 8 -np 512", "--nodes=64 --gres=gpu:8 --ntasks-per-node=8"),
        ("--nodes 4 --min-np 8", "--nodes=4 --ntasks-per-node=1"),
        ("-N 2-4 --gres gpu:a100:2", "--ntasks-per-node=2 --nodes=2-4 --gres=gpu:a100:2"),
        ("-n 64 -x gpu[1-3] -x A=1 -s", "--ntasks=64 --exclude=gpu[1-3] --oversubscribe"),
        ("--gres=gpu:2,gpumem:10240", "--nodes=1 --ntasks-per-node=2 --gres=gpu:2,gpumem:10240"),
        ("--ntasks=8 --gpus 4", "--nodes=1 --gres=gpu:4 --ntasks=8"),
        ("--gpus 2 --gres tmp:9G", "--nodes=1 --gres=gpu:2,tmp:9G --ntasks-per-node=2"),
        ("--detach --parsable -Q --nice -H", "--nodes=1 --ntasks-per-node=1 --nice --hold"),
        ("--nodes 2 --npernode 3 --x11=true --site=a", "--nodes=2 --ntasks-per-node=3 --x11 --site=a"),
    ],
)
def test_sbatchs_options(line, directives):
    found, words = script(f"{line} python train.py")

    assert found == directives
    assert words[words.index("--") :] == ["--", "python", "train.py"]
    assert mpirun_flags.parse(words[words.index("launch") + 1 :]).command == ("python", "train.py")


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("'/opt/my tools/run' -n 3", ["/opt/my tools/run", "-n", "3"]),
        ("'/usr/bin/python9 code/train.py'", ["/usr/bin/python9", "code/train.py"]),
        ("'./run.sh data/x'", ["./run.sh", "data/x"]),
        ("'/opt/conda/bin/torchrun src/train.py'", ["/opt/conda/bin/torchrun", "src/train.py"]),
        ("--wrap 'srun python t.py # why'", ["python", "t.py"]),
        ("--wrap 'source env.sh; ./run ~/x'", ["bash", "-c", "source env.sh; ./run ~/x"]),
        ("--wrap 'cd code && ./run'", ["sh", "-c", "cd code && ./run"]),
        ("--wrap 'mpirun -np 2 /opt/run data/x'", ["/opt/run", "data/x"]),
    ],
)
def test_a_submitted_command_is_as_typed(line, command):
    words = script(f"-J mine {line}")[1]

    assert words[words.index("--") + 1 :] == command
    assert words[words.index("--name") + 1] == "mine"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--nodes 2 --gpus 2 -np 99", "-np is 99, but .* has only 4 slots"),
        ("-N 2 --gres=gpu:2 --min-np 5", "--min-np is 5"),
        ("-N 2 -G 2 -np 3", "only 2 GPUs in all"),
        ("--gpus 2 --gpus-per-node 2", "both ask for GPUs"),
        ("-x node7", "sbatch's option or mpirun's"),
        ("-N2 --ntasks-per-node=4 --gpus-per-task=1 -np 99", "only 8 slots"),
        ("-H a,b", "stands where the command should"),
        ("--nice 10", "stands where the command should"),
        ("--hosts a,b", "cannot have --hosts"),
        ("--max-restarts 1 mpirun --spare c", "cannot have spare"),
    ],
)
def test_submissions_that_are_refused_before_they_queue(line, words):
    with pytest.raises(UsageError, match=words):
        script(f"{line} true")


def test_an_unknown_option_never_takes_the_command_silently(capsys):
    script("--site-switch python train.py")

    assert "--site-switch is not known" in capsys.readouterr().err


def test_arenas_short_options_and_switches(folder):
    (folder / "job.yaml").write_text("sync: false\ndetach: true\n")
    line = "-e A=1 -eB=2 -n team -d set:/data -l k=v -a n=t -p high --hostNetwork true --job-file job.yaml"

    asked = pod_request(f"{line} 'horovodrun --mpi -np 1 python train.py'")

    assert (asked.namespace, asked.labels, asked.annotations) == ("team", {"k": "v"}, {"n": "t"})
    assert asked.job.env.items() >= {("A", "1"), ("B", "2")}
    assert (asked.placement["hostNetwork"], asked.placement["priorityClassName"]) == (True, "high")
    assert asked.job.command == ("python", "train.py")


def test_mpiruns_mapping_in_pods():
    asked = pod_request("--workers 2 --gpus 4 'mpirun -N 2 --report-bindings python train.py'")

    assert [each.ranks for each in asked.placements] == [(0, 1), (2, 3)]
    assert "--report-bindings" in json.dumps(list(yaml.safe_load_all(manifests.as_yaml(asked))))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--queue python train.py", "--queue is 'python'"),
        ("--sync true", "--sync does not apply on Kubernetes"),
        ("'horovodrun --gloo true'", "--gloo does not apply on Kubernetes"),
    ],
)
def test_what_is_refused_on_kubernetes(line, words):
    with pytest.raises(UsageError, match=words):
        pod_request(line)


def test_a_named_rdma_device_needs_no_other_flag():
    asked = pod_request("--device rdma/hca_shared_devices_a=1 --runtime-class gpu true")

    assert (asked.rdma, asked.resources) == (True, {"rdma/hca_shared_devices_a": "1"})
    assert {"IPC_LOCK", "runtimeClassName:"} < set(manifests.as_yaml(asked).split())


def test_rdma_with_a_resource_of_any_name_and_no_runtime_class():
    asked = pod_request("--rdma --gpus 1 --device nvidia.com/hostdev=1 --runtime-class none true")

    assert (asked.rdma, list(asked.resources)) == (True, ["nvidia.com/gpu", "nvidia.com/hostdev"])
    assert (asked.finds_rdma, asked.finds_runtime, asked.placement) == (False, False, {})
