"""Jobs on a real Kubernetes of one node."""

import contextlib
import json
import os
import re
import signal
import time

import pytest

from tests.cluster.test_direct_launchers import MEETS
from tests.harness import cluster as harness
from tests.harness import jobs, kubernetes, manual, needs
from tests.harness.cluster import HOME, REPOSITORY, eventually
from tests.harness.command import refused
from tests.harness.images import DATA
from tests.harness.kubernetes import CPU_IMAGE, TINY_IMAGE, TOOLS_IMAGE

pytestmark = pytest.mark.xdist_group("kubernetes")
DEFINITION = REPOSITORY.parent / "shared/data/kubeflow.org_mpijobs.yaml"


@pytest.fixture(scope="module")
def node(tmp_path_factory, tiny_image):
    needs.need(not harness.unavailable(), harness.unavailable() or "")
    with harness.Cluster(tmp_path_factory.mktemp("kubernetes"), ["node"], awkward=False) as made:
        host = made.add("node", exposed=[needs.conda("kubernetes")])
        with kubernetes.running(host):
            kubernetes.load(host, TINY_IMAGE, tiny_image)
            yield host


@pytest.fixture(scope="module")
def git_server(node):
    """The address of the folder `served`."""
    needs.program("git")
    node.run("git", "init", "-q", "served/empty")
    address = f"git://{node.address}"
    with node.started("git", "daemon", "--export-all", f"--base-path={HOME}/served"):
        eventually(lambda: not node.run("git", "ls-remote", f"{address}/empty", status=None).returncode)
        yield address


@pytest.fixture(scope="module")
def loaded_cpu_image(node, cpu_image):
    return kubernetes.load(node, CPU_IMAGE, cpu_image)


@pytest.fixture
def submit(request, node):
    wants_tensorflow = request.node.get_closest_marker("tensorflow")
    image = request.getfixturevalue("loaded_cpu_image") if wants_tensorflow else TINY_IMAGE
    yield lambda line, *more, **options: node.hvdctr(f"submit k8s --image {image} {line}", *more, **options)
    for job in json.loads(node.hvdctr("list --json").stdout)["jobs"]:
        node.hvdctr(f"delete {job['name']}")
    assert ours(node) == []


@contextlib.contextmanager
def offering(node, resource, count):
    """While this lasts, the node has an extended resource, as a device plugin would give it."""

    def offer(amount):
        patch = json.dumps({"status": {"capacity": {resource: amount}, "allocatable": {resource: amount}}})
        node.run("kubectl", "patch", "node/node", "--subresource=status", "--type=merge", "-p", patch)

    offer(str(count))
    try:
        yield
    finally:
        offer("0")


def ours(node):
    return node.run("kubectl", "get", "pods,jobs,services,secrets", "-A", "-l", "hvdctr/job", "-oname").stdout.split()


def ended(node, name):
    return eventually(lambda: (job := jobs.described(node, name))["status"] not in ("pending", "running") and job, 90)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_an_arena_line_is_submitted_followed_shown_and_deleted(node, submit, git_server):
    commit = jobs.repository(node, "served/models.git")
    node.run("mkdir", "logs")
    line = (
        f"--name=mine --workers=2 --memory=2Gi --syncMode=git --syncSource={git_server}/models.git "
        f"--env=GIT_SYNC_BRANCH=tuned --sync-image={TOOLS_IMAGE} --tensorboard --data-dir={HOME}/logs:/training_logs"
    )

    assert submit(line, "mpirun python code/models/scalars.py 600").stdout == "mine\n"

    assert jobs.followed(node, "mine", 2) == [f"[{rank}] weight=0.5 gpus=None local=0" for rank in (0, 1)]
    job = jobs.described(node, "mine")
    assert (job["status"], job["commit"], job["digest"][:7]) == ("running", commit, "sha256:")
    assert [(each["role"], each["node"], each["ranks"]) for each in job["instances"]] == [
        ("launcher", "node", []),
        ("worker", "node", [0]),
        ("worker", "node", [1]),
    ]
    assert jobs.served_weight(node, job["tensorboard"]) == 0.5
    assert node.hvdctr("logs mine --rank 1 --tail 1").stdout == "[1] weight=0.5 gpus=None local=0\n"
    for more in ([], ["--logdir=/training_logs"]):  # the job's own, and then another
        with node.started("hvdctr", "tensorboard", "mine", *more) as tensorboard:
            assert jobs.served_weight(node, tensorboard.stdout.readline().strip()) == 0.5
            os.kill(tensorboard.inner, signal.SIGINT)
            assert tensorboard.wait(30) == 130

    node.hvdctr("delete mine")

    assert ours(node) == []


def test_a_job_is_looked_into(node, submit):
    submit("--name odd --workers 2 -np 3 --stdin python -c", jobs.WAITS)

    jobs.look_into(node, "odd", "odd-1")

    assert len(node.hvdctr("exec --rank 2 cat", input="x" * 2_000_000).stdout) == 2_000_000
    jobs.end_by_input(node, "odd")


@pytest.mark.thorough
def test_a_hang_is_reported_and_then_ended(node, submit):
    submit("--name hung --workers 3 --stdin --progress-timeout 16 --launcher torch python -c", jobs.WAITS)

    assert "rank 0 on hung-0" in eventually(lambda: jobs.described(node, "hung")["hang"], 90)

    assert "is at <string>:3" in ended(node, "hung")["error"]


def test_each_pod_clones_the_code(node, submit, git_server):
    commit = jobs.repository(node, "served/code.git")
    source = f"--sync-source {git_server}/code.git --sync-branch tuned --sync-image {TOOLS_IMAGE}"

    submit(f"--name cloned --workers 2 {source} grep -cvm1 'the wrong branch' code/code/scalars.py")

    assert sorted(node.hvdctr("logs -f cloned").stdout.splitlines()) == ["[0] 1", "[1] 1"]
    assert ended(node, "cloned")["commit"] == commit


def test_words_arrive_unchanged_and_a_failure_is_named(node, submit):
    words = ["$(HOME)", "$$", "a b", "two\nlines"]
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], os.environ['TOKEN']]))"
    submit(
        "--name words --workers 2 -np 3 --env TOKEN --env PYTHONUNBUFFERED=1 python -c",
        script,
        *words,
        env={"TOKEN": "s3cret $(X)"},
    )
    submit(
        "--name fails --workers 2 sh -c",
        "[ $OMPI_COMM_WORLD_RANK = 0 ] && sleep 600; sleep 600 & printf bad >&2; exit 7",
    )

    lines = node.hvdctr("logs -f words").stdout.splitlines()

    assert [json.loads(line[4:]) for line in lines if line.startswith("[")] == [[words, "s3cret $(X)"]] * 3
    assert "s3cret" not in node.run("kubectl", "get", "jobs,pods", "-oyaml").stdout
    assert ended(node, "words")["status"] == "succeeded"
    failed = ended(node, "fails")
    assert (failed["exit_status"], failed["error"]) == (7, "fails-1: rank 1 exited with status 7: bad")
    eventually(lambda: "Running" not in node.run("kubectl", "get", "pods").stdout)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_benchmark_is_submitted(node, submit):
    submit("--name fast --workers 2 bench synthetic --scaling --warmup 1 --steps 2 --rounds 2 --json")

    log = node.hvdctr("logs -f fast").stdout

    result, _ = json.JSONDecoder().raw_decode(log[log.index("{") :])
    assert [each["host"] for each in result["by_rank"]] == ["fast-0", "fast-1"]
    assert [each["ranks"] for each in result["scaling"]] == [1, 2]
    assert ended(node, "fast")["status"] == "succeeded"


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_a_script_is_audited(node, submit):
    script = f"--config-file {REPOSITORY}/tests/data/training.py:/training.py"
    submit(f"--name wrong --workers 2 --audit {script} python /training.py tape summed")

    assert "warning: audit: the gradients are summed" in node.hvdctr("logs -f wrong").stdout
    assert ended(node, "wrong")["status"] == "succeeded"


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_examples_job_file(node, submit, git_server):
    node.run("sh", "-c", f"mkdir -p served/hvdctr kept && cp -r {REPOSITORY}/examples served/hvdctr")
    commit = "git init -q && git add . && git -c user.name=test -c user.email=test@example.test commit -qm first"
    node.run("sh", "-c", commit, cwd="served/hvdctr")
    text = (REPOSITORY / "examples/k8s.yaml").read_text()
    node.write("k8s.yaml", text.replace("  data: [checkpoints:", f"  mount: [{HOME}/kept:"))  # this node has no claims
    source = f"--sync-source {git_server}/hvdctr --sync-image {TOOLS_IMAGE}"

    submit(f"--name example --job-file k8s.yaml --gpus 0 {source}")

    assert "[0] Epoch 5/5" in node.hvdctr("logs -f example").stdout
    assert (ended(node, "example")["status"], node.path("kept/checkpoint").exists()) == ("succeeded", True)


@pytest.mark.thorough
@pytest.mark.tensorflow
def test_the_walkthrough(node, submit, git_server):
    jobs.repository(node, "served/team/models.git")
    source = f"{git_server}/team/models.git"
    instead = {"--gpus 4": "--gpus 0", "registry.example/team/ngc-tf2:1": CPU_IMAGE, "train.py": "scalars.py 45"}
    instead["https://git.example/team/models.git"] = f"{source} --sync-branch tuned --sync-image {TOOLS_IMAGE}"
    _, start, tensorboard, end = manual.walk("Kubernetes", instead)

    node.run("sh", "-ec", start)
    with node.started(*tensorboard.split()) as serving:
        assert jobs.served_weight(node, serving.stdout.readline().strip()) == 0.5
    said = node.run("sh", "-ec", end).stdout

    assert (said.count("weight=0.5"), said.endswith("deleted mine\n")) == (2, True)


def test_a_followers_stdout_stays_in_the_log(node, submit):
    follower = "trap 'echo Horovod has been shut down >&2; [ -t 1 ] || echo saved; exit 1' TERM; sleep 600 & wait"
    submit("--name last --workers 2 sh -c", f"[ $OMPI_COMM_WORLD_RANK = 1 ] || {{ sleep 2; exit 7; }}; {follower}")

    log = node.hvdctr("logs -f last").stdout

    assert ("[1] saved" in log, "shut down" in log) == (True, False), log


def test_a_failed_command_is_run_again(node, submit):
    submit(
        "--name again --workers 2 --retry 2 sh -c",
        "echo tried; [ -e /tmp/once ] || { touch /tmp/once; sleep 1; false; }",
    )

    log = node.hvdctr("logs -f again").stdout

    assert (log.count("[1] tried"), ended(node, "again")["status"]) == (2, "succeeded")


def test_the_quick_checks_run_in_the_pods(node, submit):
    submit("--name typo --workers 3 python trian.py")

    assert ended(node, "typo")["error"] == "typo-0, typo-1, typo-2: the container cannot read trian.py in /"
    eventually(lambda: "Running" not in node.run("kubectl", "get", "pods").stdout)


def test_an_image_without_openssh(node, submit):
    node.write("empty", "")
    hidden = f"--mount {HOME}/empty:/usr/sbin/sshd:ro --mount {HOME}/empty:/usr/bin/ssh:ro"
    script = f"--config-file {REPOSITORY}/tests/data/mpi_allreduce.py:/run.py"

    submit(f"--name bare --workers 2 -np 4 {hidden} {script} python /run.py")

    assert node.hvdctr("logs -f bare").stdout.count("sum=1111..1111") == 4


@pytest.mark.parametrize("index", [0, 1], ids=["launcher", "worker"])
def test_a_pod_that_is_evicted_before_the_start_is_replaced(node, submit, index):
    """The third pod is held up until then: each asks for a resource of which the node has two."""

    def running():
        listed = json.loads(node.run("kubectl", "get", "pods", "-ojson").stdout)["items"]
        return sorted(each["metadata"]["name"] for each in listed if each["status"]["phase"] == "Running")

    with offering(node, "example.test/seat", 2):
        submit("--name late --workers 3 --device example.test/seat=1 hostname")
        name = eventually(lambda: len(names := running()) == 2 and names, 60)[index]
        time.sleep(2)  # for them to find each other
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        node.run(
            "kubectl", "create", "--raw", f"/api/v1/namespaces/default/pods/{name}/eviction", "-f-", input=eviction
        )
        eventually(lambda: name not in running(), 60)
        assert jobs.described(node, "late")["status"] == "pending"
        with offering(node, "example.test/seat", 3):
            assert ended(node, "late")["status"] == "succeeded"


def test_the_clusters_runtime_class_and_rdma_devices(node, submit):
    runtime_class = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
    node.run("kubectl", "create", "-f-", input=json.dumps(runtime_class | {"handler": "runc"}))

    with offering(node, "nvidia.com/gpu", 1), offering(node, "rdma/hca_shared_devices_a", 1):
        submit("--name found --gpus 1 --rdma true")
        log = node.hvdctr("logs -f found").stdout
        with offering(node, "rdma/other", 1):
            refused(submit("--rdma true", status=2), "several kinds of RDMA device", "--device")
    refused(submit("--rdma true", status=2), "no node offers", "--device")
    node.run("kubectl", "delete", "runtimeclass/nvidia")

    spec = json.loads(node.run("kubectl", "get", "job/found", "-ojson").stdout)["spec"]["template"]["spec"]
    assert spec["runtimeClassName"] == "nvidia"
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1", "rdma/hca_shared_devices_a": "1"}
    assert "found-0: it was given GPUs, but its container sees none" in log


def test_a_sidecar_that_outlives_the_job(node, submit):
    """It is put in by hand, where a webhook would inject it."""
    submit("--name mesh --selector held=yes sh -c", "echo bad >&2; exit 7")
    job = json.loads(node.run("kubectl", "get", "job/mesh", "-ojson").stdout)
    node.run("kubectl", "patch", "job/mesh", "-p", '{"spec": {"suspend": true}}')
    eventually(lambda: not node.run("kubectl", "get", "pods", "-oname").stdout)
    spec, index = job["spec"]["template"]["spec"], "batch.kubernetes.io/job-completion-index"
    del spec["nodeSelector"]
    spec["containers"][0]["env"].append({"name": "JOB_COMPLETION_INDEX", "value": "0"})
    spec["containers"].append({"name": "istio-proxy", "image": TOOLS_IMAGE})
    labels = {key: value for key, value in job["spec"]["template"]["metadata"]["labels"].items() if "hvdctr" in key}
    made = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "mesh-0", "labels": labels | {index: "0"}}}
    node.run("kubectl", "create", "-f-", input=json.dumps(made | {"spec": spec | {"terminationGracePeriodSeconds": 0}}))

    assert "[0] bad" in node.hvdctr("logs -f mesh").stdout
    assert (ended(node, "mesh")["exit_status"], ended(node, "mesh")["status"]) == (7, "failed")


def test_on_the_nodes_network(node, submit):
    """Two such pods cannot share a node, so there is one."""
    submit("--name wide --hostNetwork -np 2 hostname")

    assert sorted(node.hvdctr("logs -f wide").stdout.splitlines()) == ["[0] node", "[1] node"]


def test_a_private_repository(node, submit):
    commit = jobs.repository(node, "private/code.git")
    login = {"GIT_SYNC_USERNAME": "me", "GIT_SYNC_PASSWORD": "s3cret $x"}
    server = ["python3", REPOSITORY / "tests/data/git_server.py", node.address, "8418", "private", "me:s3cret $x"]
    source = f"--sync-source http://{node.address}:8418/code.git --sync-commit {commit} --sync-image {TOOLS_IMAGE}"

    with node.started(*server) as serving:
        serving.stdout.readline()
        submit(f"--name open {source} -e GIT_SYNC_USERNAME -e GIT_SYNC_PASSWORD sh -c", "ls code/code; env", env=login)
        submit(f"--name shut {source} true")
        log, error = node.hvdctr("logs -f open").stdout, ended(node, "shut")["error"]

    assert ("[0] scalars.py" in log, "s3cret" in log + error) == (True, False)
    assert "its clone failed: " in error


def test_a_retry_leaves_no_rank_of_the_try_before(node, submit):
    first = "touch /tmp/once; [ $OMPI_COMM_WORLD_RANK = 1 ] || { sleep 1; exit 3; }; trap '' TERM; exec sleep 600"
    script = f"[ -e /tmp/once ] || {{ {first}; }}; ! grep -qs '^sleep' /proc/*/cmdline"

    submit("--name twice --workers 2 --retry 1 sh -c", script)

    assert ended(node, "twice")["status"] == "succeeded"
    eventually(lambda: "Running" not in node.run("kubectl", "get", "pods").stdout)


def test_an_evicted_worker_is_replaced_and_stop_keeps_the_log(node, submit):
    line = f"--name long --workers 2 --grace 30 --max-restarts 2 --config-file {DATA}/saving.py:/saving.py"
    submit(f"{line} python /saving.py 2.5")
    eventually(lambda: node.hvdctr("logs long").stdout.count("up 1") == 2, 90)

    node.run("kubectl", "delete", "pod", "--wait=false", "-l", "batch.kubernetes.io/job-completion-index=1")

    eventually(lambda: node.hvdctr("logs long").stdout.count("up 2") == 2, 120)
    assert [bool(each["cause"]) for each in jobs.described(node, "long")["attempts"]] == [True, False]
    node.hvdctr("stop long")
    job, log = jobs.described(node, "long"), node.hvdctr("logs long").stdout
    assert (job["status"], log.count("heard 15"), log.count("] saved"), ours(node)) == ("stopped", 4, 4, []), log
    assert ["long-1: the pod was lost" in each["cause"] for each in job["attempts"]] == [True, False]

    submit("--name long --max-restarts 1 sh -c", "[ $HVDCTR_ATTEMPT = 2 ]")

    assert [each["cause"] for each in ended(node, "long")["attempts"]] == ["long-0: rank 0 exited with status 1", None]
    assert node.hvdctr("logs long-old1").stdout == log


def test_ranks_without_mpi_meet_fail_and_are_tried_again(node, submit):
    first = "touch /tmp/once; [ $RANK != 2 ] || { sleep 1; exit 3; }; sleep 600"
    script = f'[ -e /tmp/once ] || {{ sleep 1; {first}; }}; exec python -c "$MEETS"'

    submit("--name direct --workers 2 -np 3 --launcher torch --retry 1 -x MEETS sh -c", script, env={"MEETS": MEETS})

    done = node.hvdctr("logs -f direct")
    assert "direct-1: rank 2 exited with status 3" in done.stdout + done.stderr
    assert "[0] [b'1', b'2']" in done.stdout
    assert ended(node, "direct")["status"] == "succeeded"


@pytest.mark.parametrize("line", ["pytorch python", "pytorch torchrun", "jax python"])
@pytest.mark.thorough
@pytest.mark.framework
def test_a_framework_trains_in_an_image_without_mpi(node, submit, built, line):
    framework, program = line.split()
    image = kubernetes.load(node, f"registry.example/{framework}:1", built(framework))
    node.run("install", "-Dm644", "-t", "code", DATA / "faulty.py", DATA / f"train_{framework}.py")
    where = f"--image {image} --data-dir={HOME}/code:/code -x PATH=/opt/conda/bin:/usr/bin:/bin"  # it has only files

    submit(f"--name trains --workers 2 {where} {program} /code/train_{framework}.py")

    lines = node.hvdctr("logs -f trains").stdout.splitlines()
    assert sorted(each for each in lines if "size=" in each) == [f"[{at}] size=2 right=True" for at in (0, 1)], lines


def test_a_lost_pod_ends_the_job_and_the_log_stays(node, submit):
    submit("--name cut --workers 2 sh -c", "echo weight=; sleep 600")
    jobs.followed(node, "cut", 2)

    node.run("kubectl", "delete", "pod", jobs.described(node, "cut")["instances"][2]["name"])

    assert ended(node, "cut")["error"] == "cut-1: the pod was lost"
    assert "[1] weight=" in node.hvdctr("logs cut").stdout
    eventually(lambda: not re.search("Running|Pending", node.run("kubectl", "get", "pods").stdout))


@pytest.mark.thorough
def test_daemons_that_never_call_back_end_the_job(node, submit):
    submit("--name mute --workers 2 --start-timeout 30 --mpi-args", "-mca orte_launch_agent 'sleep 600;'", "true")

    assert ended(node, "mute")["error"].startswith("no rank has started within 30 s")
    eventually(lambda: "Running" not in node.run("kubectl", "get", "pods").stdout)


@pytest.mark.thorough
def test_a_failed_clone_ends_every_pod(node, submit):
    submit(f"--name code --workers 3 --sync-source git://{node.address}/none.git --sync-commit {'a' * 40} true")

    assert "its clone failed: sh: 2: git: not found" in ended(node, "code")["error"]
    eventually(lambda: "Running" not in node.run("kubectl", "get", "pods").stdout)


def test_a_job_that_waits_and_ones_that_are_rejected(node, submit):
    refused(submit("--namespace nowhere true", status=1), "Kubernetes has rejected the job", '"nowhere" not found')
    refused(submit("--memory plenty true", status=1), "Kubernetes has rejected the job", "quantities must match")
    refused(submit("--priority urgent true", status=1), "no PriorityClass with name urgent")
    refused(submit("--kind mpijob true", status=2), "no MPI Operator")
    assert (ours(node), json.loads(node.hvdctr("list --json").stdout)["jobs"]) == ([], [])

    submit("--name waits --gpus 8 true")

    assert "Insufficient nvidia.com/gpu" in eventually(lambda: jobs.described(node, "waits")["reason"])
    node.run("kubectl", "delete", "job", "waits")
    eventually(lambda: not ours(node))
    assert jobs.described(node, "waits")["status"] == "lost"


@pytest.fixture
def definition(node):
    """The MPIJob type, without its operator."""
    if not DEFINITION.exists():
        pytest.skip(f"the MPIJob definition is not at {DEFINITION}")
    node.run("kubectl", "apply", "--server-side", "-f-", input=DEFINITION.read_text())
    eventually(lambda: not node.run("kubectl", "get", "mpijobs", status=None).returncode)
    yield
    node.run("kubectl", "delete", "crd/mpijobs.kubeflow.org")


def test_an_mpijobs_pods_work_together(node, definition, submit):
    """They are made here, and named as the operator names them."""
    submit("--name apart --workers 2 hostname")
    job = json.loads(node.run("kubectl", "get", "mpijob/apart", "-ojson").stdout)
    headless = {"clusterIP": "None", "selector": {"hvdctr/job": "apart"}}
    made = [{"kind": "Service", "metadata": {"name": "apart", "labels": job["metadata"]["labels"]}, "spec": headless}]
    for role, name in (("Launcher", "apart-launcher"), ("Worker", "apart-worker-0"), ("Worker", "apart-worker-1")):
        template = job["spec"]["mpiReplicaSpecs"][role]["template"]
        index = {"training.kubeflow.org/replica-index": name[-1]} if role == "Worker" else {}
        spec = template["spec"] | {"hostname": name, "subdomain": "apart", "restartPolicy": "Never"}
        metadata = {"name": name, "labels": template["metadata"]["labels"] | index}
        made.append({"kind": "Pod", "metadata": metadata, "spec": spec})
    for each in made:
        node.run("kubectl", "create", "-f-", input=json.dumps(each | {"apiVersion": "v1"}))

    lines = node.hvdctr("logs -f apart").stdout.splitlines()

    assert sorted(line for line in lines if line.startswith("[")) == ["[0] apart-worker-0", "[1] apart-worker-1"]
    assert ended(node, "apart")["status"] == "succeeded"


def test_the_api_server_accepts_our_mpijob(node, definition, submit):
    line = (
        "--name op --workers 2 --gpus 4 --cpu 500m --data claim:/data --image-pull-secret ngc --gang --toleration all"
    )

    submit(f"{line} python train.py")

    spec = json.loads(node.run("kubectl", "get", "mpijob/op", "-ojson").stdout)["spec"]
    assert (spec["slotsPerWorker"], spec["runPolicy"]["cleanPodPolicy"]) == (4, "All")
    assert {role: each["replicas"] for role, each in spec["mpiReplicaSpecs"].items()} == {"Launcher": 1, "Worker": 2}
    assert jobs.described(node, "op")["status"] == "pending"
    node.hvdctr("delete op")
    assert node.run("kubectl", "get", "mpijobs", "-oname").stdout == ""
    older = DEFINITION.read_text().replace("launcherCreationPolicy:", "notYetThere:")
    node.run("kubectl", "apply", "--server-side", "-f-", input=older)
    eventually(lambda: "notYetThere" in node.run("kubectl", "explain", "mpijob.spec", status=None).stdout)
    submit("--name old --workers 2 --gpus 4 true")
    assert jobs.described(node, "old")["scheduler_id"] == "default/Job/old"
