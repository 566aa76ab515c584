import json
import os
import signal

import pytest

from tests.cluster.conftest import assert_allreduce
from tests.harness.cluster import HOME, SUBNET, UID, eventually
from tests.harness.command import refused

LEFTOVERS = ("orted", "mpirun", "sleep", "hvdctr-job", "hvdctr-agent")


@pytest.fixture
def launch(login, start):
    start("-H a,b")
    return lambda line, *more, **options: login.hvdctr(f"launch {line}", *more, **{"cwd": "work", **options})


def test_lines_are_tagged_by_rank_and_keep_their_stream(launch):
    done = launch("-np 3 -H a:2,b:2 sh -c", 'echo "out $(hostname)"; printf "err $OMPI_COMM_WORLD_SIZE" >&2')

    assert sorted(done.stdout.splitlines()) == ["[0] out a", "[1] out a", "[2] out b"]
    assert sorted(done.stderr.splitlines()) == ["[0] err 3", "[1] err 3", "[2] err 3"]


def test_no_line_is_lost_or_mixed_in_a_flood(launch):
    lines = launch("-H a:2,b:2 seq 50000").stdout.splitlines()

    for rank in range(4):
        assert [line[4:] for line in lines if line.startswith(f"[{rank}] ")] == [str(n) for n in range(1, 50001)]


def test_the_jobs_exit_status_is_ours(launch):
    done = launch("-H a,b sh -c", '[ "$OMPI_COMM_WORLD_RANK" = 0 ] && sleep 600; echo bad >&2; exit 7', status=7)

    assert "[1] bad" in done.stderr


def test_arguments_and_variables_arrive_unchanged(launch):
    words = ["a b", "", ":", "--", "-np", "$HOME `id`", 'it\'s "so"', "two\nlines", "naïve", "\\"]
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], *map(os.getenv, ['A', 'B', 'NCCL_DEBUG', 'KEY'])]))"
    env = {"B": " $x\n'", "NCCL_DEBUG": "INFO", "KEY": "not named, so not sent"}

    done = launch("-H a,b -x 'A=1 2' -x B -x PATH python -c", script, *words, env=env)

    assert [json.loads(line[4:]) for line in done.stdout.splitlines()] == [[words, "1 2", env["B"], "INFO", None]] * 2


def test_each_host_is_told_its_own_interface(cluster, launch):
    done = launch("-H a,b --verbose printenv NCCL_SOCKET_IFNAME")

    assert sorted(done.stdout.splitlines()) == [
        f"[{rank}] ={cluster[name].interface}" for rank, name in enumerate("ab")
    ]
    assert f"btl_tcp_if_include {SUBNET}.0/24" in done.stderr


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.fault(29)
def test_output_is_live_and_a_signal_ends_the_job_everywhere(cluster, login, launch, ending):
    stubborn = "trap '' TERM INT; setsid -f sleep 601; echo running; sleep 600"
    with login.started("hvdctr", "launch", "-H", "a,b", "sh", "-c", stubborn, cwd="work") as job:
        assert sorted(job.stdout.readline() for _ in range(2)) == ["[0] running\n", "[1] running\n"]

        os.kill(job.inner, ending)

        assert job.wait(30) == (-ending if ending == signal.SIGKILL else 128 + ending)
    for host in (cluster["a"], cluster["b"]):
        eventually(lambda host=host: not host.running(*LEFTOVERS), 15 if ending == signal.SIGKILL else 1)
    assert launch("-H a,b sh -c 'ls -d /tmp/hvdctr-job-* /dev/shm/* | wc -l'").stdout.split()[1::2] == ["2", "2"]


def test_a_closed_pipe_ends_the_job_quietly(cluster, login, launch):
    done = login.run("sh", "-c", "hvdctr launch -H a,b yes | head -1", cwd="work")

    assert (done.stdout[3:], done.stderr) == (" y\n", "")
    assert not cluster["b"].running("yes", *LEFTOVERS)


@pytest.mark.fault(14)
def test_the_containers_variables_do_not_mislead_mpirun(login, start):
    names = ("SLURM_JOBID", "SLURM_NODELIST", "SLURM_TASKS_PER_NODE", "OMPI_MCA_oob_tcp_if_exclude")
    start("-H a,b", *(f"--env={name}=1" for name in names))

    assert sorted(login.hvdctr("launch -H a,b hostname", cwd="work").stdout.splitlines()) == ["[0] a", "[1] b"]


@pytest.mark.thorough
def test_an_exclude_list_in_open_mpis_own_settings(cluster, launch):
    settings = "btl_tcp_if_exclude = lo\noob_tcp_if_exclude = lo\n"  # which leaves docker0 in
    launch("-H a,b sh -c", 'mkdir ~/.openmpi && printf "$0" >~/.openmpi/mca-params.conf', settings)

    assert_allreduce(launch("-H a:2,b:2 python mpi_allreduce.py"), UID)


def test_the_users_ssh_aliases_are_used(cluster, login, launch):
    login.write(
        "work/config", f"Host first\n HostName a\nHost second\n HostName {cluster['b'].address}\n ProxyJump first\n"
    )

    done = launch("-H first,second --ssh-config config hostname")

    assert sorted(done.stdout.splitlines()) == ["[0] a", "[1] b"]


@pytest.mark.fault(4)
def test_a_key_that_others_may_read_still_works(login, launch):
    login.run("install", "-m", "644", ".config/hvdctr/keys/id_ed25519", "work/loose key")

    assert launch("-H a -i 'loose key' hostname").stdout == "[0] a\n"


@pytest.mark.fault(15)
def test_an_idle_host_and_an_unseen_folder_are_pointed_out(login, launch):
    login.write("work/only-here/file", "")

    done = launch("-np 2 -H a:2,b:2 pwd", cwd="work/only-here")

    assert "warning: -np 2 leaves b idle" in done.stderr
    assert f"a: the worker does not see {HOME}/work/only-here" in done.stderr
    assert done.stdout.count(f"{HOME}/work\n") == 2


@pytest.mark.fault(1, 2, 3)
def test_refusals_name_the_host_and_the_cause(login, launch):
    refused(launch("-H a,b -p 12346 true", status=1), "a: no worker listens on port 12346", "start-worker -H b")
    refused(launch("-H a -p 22 true", status=1), "a: the sshd on port 22 is not a worker with your keys")
    refused(launch("-H a,b pyhton train.py", status=1), "a, b: the worker cannot run 'pyhton'")
    refused(launch("-H a allreduce.py", status=1), "python allreduce.py")
    refused(launch("-H a,b --workdir /nowhere true", status=1), "a, b: the worker has no folder /nowhere")
    refused(launch(f"-H a -i {HOME}/.ssh/id_ed25519 true", status=1), "does not accept your key")
    login.hvdctr("keys rotate")
    refused(launch("-H a true", status=1), "not a worker with your keys")


@pytest.mark.thorough
def test_as_many_ranks_as_a_host_may_have(launch):
    assert len(launch("-H a:256 echo here").stdout.splitlines()) == 256
