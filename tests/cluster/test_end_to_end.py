"""The main job, in each of the ways that it can be run."""

import shlex

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import images, needs
from tests.harness.cluster import HOME, REPOSITORY, UID, eventually
from tests.harness.command import hvdctr, refused

LAUNCH = "launch -np 4 -H a:2,b:2 -p 12345"


@pytest.mark.thorough(runtime=["docker", "enroot"])
@pytest.mark.tensorflow
@pytest.mark.xdist_group("cpu-image-in-docker")
@pytest.mark.thorough(runtime=["apptainer"])
def test_four_ranks_on_two_hosts(cluster, login, start, runtime):
    own_ssh = [host.run("sh", "-c", "ls -lA --full-time .ssh; cat .ssh/*").stdout for host in cluster.hosts.values()]

    login.hvdctr("keys distribute -H a,b")
    started = start("--port 12345 -H a,b", runtime=runtime)
    done = login.hvdctr(f"{LAUNCH} python allreduce.py", cwd="work")

    assert started.stdout.splitlines() == [f"{host}: worker ready on port 12345 ({runtime})" for host in "ab"]
    assert_allreduce(done, UID)
    assert "warning:" not in started.stderr + done.stderr
    for host, name in (("a", "rank1.out"), ("b", "rank2.out")):
        made = cluster[host].path(f"work/{name}").stat()
        assert (made.st_uid, made.st_gid) == (UID, UID)
    login.hvdctr("stop-worker --port 12345 -H a,b")
    for host in (cluster["a"], cluster["b"]):
        assert not host.running("hvdctr", "orted")
        assert not list(host.path("/dev/shm").iterdir())
        assert runtime != "docker" or host.run("docker", "ps", "-aq").stdout == ""
    after = [host.run("sh", "-c", "ls -lA --full-time .ssh; cat .ssh/*").stdout for host in cluster.hosts.values()]
    assert after == own_ssh


def test_the_agent_runs_on_python_3_6(cluster, login, start):
    needs.conda("python3.6")
    assert login.run("ssh", "b", "python3 -V").stdout.startswith("Python 3.6.")
    # Its locale is ASCII there, and the folder's name is not.
    for host in (login, cluster["b"]):
        host.write("work/données/note", "trouvé")

    start("-H b", cwd="work/données")

    assert login.hvdctr("launch -H b cat note", cwd="work/données").stdout == "[0] trouvé\n"
    reaper = next(iter(cluster["b"].running("reaper.py")))
    assert cluster["b"].path(f"/proc/{reaper}/exe").readlink().name == "python3.6"


@pytest.fixture
def by_hand(cluster, start):
    """Starts a container with Docker itself, as people do today. Gives a function that runs in it."""
    need_runtime(cluster, "docker")
    start("-H a,b", runtime="docker")  # only to get the image there
    image = cluster["a"].run("docker", "inspect", "-f", "{{.Config.Image}}", f"hvdctr-{UID}-12345").stdout.strip()
    cluster["login"].hvdctr("stop-worker -H a,b")

    def run(name, options, *command):
        words = f"docker run -d --name mine --init --network host -v {HOME}/work:/work -w /work {options}"
        cluster[name].run(*shlex.split(words), image, *command)
        return lambda *argv, **how: cluster[name].run("docker", "exec", "mine", *argv, **how)

    yield run
    for name in "ab":
        cluster[name].run("docker", "rm", "-f", "mine", status=None)


def test_hvdctr_inside_the_containers(cluster, by_hand, inside):
    options = f"-v {REPOSITORY}:/source:ro -v /home/shared:/shared"
    on_a, on_b = (by_hand(name, options, "sleep", "infinity") for name in "ab")

    started = on_b(*inside, *shlex.split("start-worker --port 12345 --runtime none --ssh-dir /shared/ssh"))
    done = on_a(*inside, *shlex.split(f"{LAUNCH} --runtime none --ssh-dir /shared/ssh python mpi_allreduce.py"))

    assert started.stdout == "localhost: worker ready on port 12345 (none)\n"
    assert_allreduce(done, 0)
    # In a container, `auto` means the same.
    assert "already running" in on_b(*inside, "start-worker", "--ssh-dir", "/shared/ssh").stdout
    assert on_a(*inside, "launch", "-np", "2", "echo", "here").stdout.count("here") == 2
    assert "stopped" in on_b(*inside, "stop-worker").stdout
    cluster["a"].run("rm", "-r", "/home/shared/ssh", root=True)


@pytest.mark.fault(3)
def test_a_stock_sshd_with_a_shared_key_folder(cluster, login, by_hand):
    login.hvdctr("keys init --ssh-dir /home/shared/ssh")
    stock = "cp -r /shared/ssh /root/.ssh && ssh-keygen -A && mkdir -p /run/sshd && exec /usr/sbin/sshd -De -p 12345"

    def start_stock(name):
        by_hand(name, "--ipc=host -v /home/shared:/shared -e FROM_THE_IMAGE=yes", "sh", "-c", stock)
        eventually(lambda: "listening" in cluster[name].run("docker", "logs", "mine").stderr)

    start_stock("a")
    start_stock("b")
    launch = "launch -np 4 -H root@a:2,root@b:2 -p 12345 --ssh-dir /home/shared/ssh --workdir /work"

    done = login.hvdctr(f"{launch} python mpi_allreduce.py")

    assert_allreduce(done, 0)
    assert done.stderr.count("pinned the host key") == 2
    again = login.hvdctr(f"{launch} printenv FROM_THE_IMAGE")
    assert (again.stdout.count("yes"), again.stderr) == (4, "")
    cluster["b"].run("docker", "rm", "-f", "mine")
    start_stock("b")
    refused(login.hvdctr(f"{launch} true", status=1), "root@b: the host key of the sshd on port 12345 has changed")


@pytest.mark.xdist_group("demo")
@pytest.mark.thorough
def test_demo(cpu_image):
    needs.program("ssh")

    done = hvdctr("demo", env={"HVDCTR_HOME": str(images.HOME)})

    losses = [float(line.split()[4]) for line in done.stdout.splitlines() if line.startswith("[0] epoch")]
    assert len(losses) == 10
    assert losses[-1] < losses[0] / 2
    assert "[1] rank 1 of 2" in done.stdout
    assert not list(images.HOME.glob("run/*/workers/*"))


@pytest.mark.thorough(runtime=["docker"])
def test_every_runtime_starts_a_squashfs_that_is_not_ours(cluster, login, runtime, by_mksquashfs):
    started = login.hvdctr(f"start-worker -H a --runtime {runtime} --image {by_mksquashfs}", cwd="work")

    assert "sending theirs.sqsh" not in started.stderr  # a sees the file itself
    assert login.hvdctr("launch -H a printenv FROM_THE_IMAGE", cwd="work").stdout == "[0] a b\n"
