"""Networks and hosts as sites really have them."""

import contextlib

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import needs
from tests.harness.cluster import SUBNET, UID
from tests.harness.command import refused

JOB = "-H a:2,b:2 --stall-timeout 60 python mpi_allreduce.py"


@pytest.fixture
def launch(cluster, login, image):
    def launch(line, *more, verb="launch", runtime="bwrap", cwd="work", **options):
        line = f"{verb} --image {image} --runtime {need_runtime(cluster, runtime)} {line}"
        return login.hvdctr(line, *more, cwd=cwd, **options)

    return launch


@pytest.fixture
def ip():
    """Changes a host's addresses or routes, until the test ends. `{}` is its interface."""
    with contextlib.ExitStack() as undo:

        def ip(host, line):
            line = line.format(host.interface)
            undo.enter_context(host.changed(f"ip {line}", f"ip {line.replace(' add ', ' del ')}"))

        yield ip


@pytest.fixture
def apart(cluster):
    """Gives a and b a second interface each, which leads to c. Then only the login host reaches their first ones."""
    with contextlib.ExitStack() as undo:
        for name in "ab":
            undo.enter_context(cluster[name].filtering(f"ip saddr {{ {SUBNET}.2, {SUBNET}.3 }} reject"))
            add = f"ip link add far type veth peer name to-{name} && ip link set far up"
            undo.enter_context(cluster[name].changed(add, "ip link del far"))
            cluster.move_interface(cluster[name], f"to-{name}", cluster["c"])
        yield


@pytest.mark.parametrize(
    ("runtime", "address"),
    [("docker", "10.99.0.1/32"), ("bwrap", "10.99.0.1/32 label {0}:1"), ("bwrap", f"{SUBNET}.77/24")],
    ids=["apart", "labelled", "in the same subnet"],
)
def test_a_second_address_on_the_jobs_interface(cluster, launch, ip, runtime, address):
    ip(cluster["a"], f"address add {address} dev {{0}}")

    assert_allreduce(launch(f"-mca pml ob1 -mca btl ^openib {JOB}", runtime=runtime), UID)


def test_addresses_that_open_mpi_cannot_be_kept_from_are_refused(cluster, launch, ip):
    host = cluster["a"]
    ip(host, "address add 10.99.0.1/32 dev {}")
    for verb in ("del", "add"):  # which puts the job's address last
        host.run("ip", "address", verb, f"{host.address}/24", "dev", host.interface, root=True)

    for verb in ("launch", "doctor"):
        done = launch(JOB, verb=verb, status=1)

        assert f"Open MPI would use 10.99.0.1, not {host.address}" in done.stdout + done.stderr


def test_routed_subnets(cluster, launch, apart, ip):
    for name, own, other in (("a", "10.1.0", "192.168.7"), ("b", "192.168.7", "10.1.0")):
        ip(cluster["c"], f"address add {own}.254/24 dev to-{name}")
        ip(cluster[name], f"address add {own}.1/24 dev far")
        ip(cluster[name], f"route add {other}.0/24 via {own}.254")
    forwarding = "echo {} >/proc/sys/net/ipv4/ip_forward"  # in c's own network namespace

    with cluster["c"].changed(forwarding.format(1), forwarding.format(0)):
        for flags in ("", "--network-interfaces far"):
            done = launch(f"--verbose {flags} {JOB}")

            assert_allreduce(done, UID)
            assert "btl_tcp_if_include 10.1.0.0/24,192.168.7.0/24" in done.stderr
            assert "invalid" not in done.stderr.lower()


def test_interface_lists_from_an_old_guide(cluster, launch):
    assert_allreduce(launch(f"-mca btl_tcp_if_exclude docker0 -x OMPI_MCA_oob_tcp_if_exclude=lo {JOB}"), UID)
    for verb in ("launch", "doctor"):
        done = launch(f"-mca btl_tcp_if_include {cluster['a'].interface} {JOB}", verb=verb, status=1)

        assert f"b: it has no interface that is {cluster['a'].interface}" in done.stdout + done.stderr
        assert "-mca btl_tcp_if_include" in done.stdout + done.stderr


def test_open_mpis_words_are_shown_when_it_cannot_start(launch):
    done = launch(f"-mca btl openib,self,sm {JOB}", status=None)

    refused(done, 'the "sm" BTL is no longer available', "see Open MPI's words above")


def test_hosts_with_only_ipv6(cluster, login, launch, ip):
    needs.need(login.path("/proc/1/net/if_inet6").exists(), "this kernel has no IPv6")
    launch("-H a,b true")
    for number, name in enumerate(("login", "a", "b"), 1):
        ip(cluster[name], f"address add fd00::{number}/64 dev {{}} nodad")
    login.write("work/config", "Host a\nHostName fd00::2\nHost b\nHostName fd00::3\n")

    with contextlib.ExitStack() as undo:
        for host in (cluster["a"], cluster["b"]):
            lines = (f"ip address {verb} {host.address}/24 dev {host.interface}" for verb in ("del", "add"))
            undo.enter_context(host.changed(*lines))
        done = launch("--ssh-config config -H a,b true", status=1)

    refused(done, "a, b: only IPv6 leads to the other hosts")


@pytest.mark.thorough(runtime=["docker", "bwrap"])
def test_a_colon_in_the_folder_and_a_space_in_the_home(cluster, launch, runtime):
    folder, home = "work/run 12:30", "/home/researcher/work/my home"
    for name in ("login", "a"):
        cluster[name].write(f"{folder}/note", "here\n")

    for flags in ("", "--sync"):
        done = launch(f"-H a {flags} cat note", runtime=runtime, cwd=folder, env={"HVDCTR_HOME": home})

        assert done.stdout == "[0] here\n"


@pytest.mark.parametrize("line", ["exec zsh", "exec bash -l", "exit"])
def test_a_login_script_that_starts_another_shell(cluster, launch, line):
    needs.program(line.split()[-1] if "zsh" in line else "bash")
    cluster["b"].write(".bashrc", f"{line}\n")
    try:
        done = launch("-H a,b true", status=1)
    finally:
        cluster["b"].run("rm", ".bashrc")

    refused(done, "b: a login script there, such as ~/.bashrc, starts another shell")


def test_a_low_limit_on_processes(cluster, login, launch):
    """The kernel counts all of a user's threads, so those of other tests' hosts too: only the lowest limit is sure."""
    cluster["b"].write(".bashrc", "ulimit -u 1\n")
    try:
        there = launch("-H b true", status=1)
    finally:
        cluster["b"].run("rm", ".bashrc")
    here = login.run("prlimit", "--nproc=1", "hvdctr", "doctor", "-H", "a", status=1)

    refused(there, "b: no more processes or threads can be started", "ulimit -u")
    refused(here, "no more processes or threads can be started")
    assert "Traceback" not in there.stderr + here.stderr


def test_mpiruns_options_on_a_real_job(cluster, login, launch):
    login.write("work/bare", "a\nb\n")
    reports = "--report-bindings -d --display-map --display-comm --timeout 90"

    assert_allreduce(launch("-np 4 -H a:1,b:1 --oversubscribe -bind-to core python mpi_allreduce.py"), UID)
    assert_allreduce(launch("-np 4 --hostfile bare --rank-by node python mpi_allreduce.py"), UID, "abab")
    done = launch(f"--hostfile bare -N 2 {reports} python mpi_allreduce.py")

    assert_allreduce(done, UID)
    assert all(each in done.stderr for each in ("not bound", "JOB MAP", "--display-comm is left out"))


def test_the_shells_variables_and_its_pipe_reach_the_ranks(cluster, login, launch, image):
    login.write("work/src/mine.py", "")
    look = "import mine, os; print(os.environ['OMP_NUM_THREADS'], os.isatty(1))"
    env = {"OMP_NUM_THREADS": "2", "PYTHONPATH": "/home/researcher/work/src"}
    line = f"hvdctr launch --image {image} --runtime bwrap -H a --sync python -c"
    at_a_terminal = "import pty, sys; pty.spawn(sys.argv[1:])"

    assert launch("-H a --sync python -c", look, env=env).stdout == "[0] 2 False\n"
    assert "[0] 2 True" in login.run("python3", "-c", at_a_terminal, *line.split(), look, env=env, cwd="work").stdout
    refused(launch("-H a python -c", look, status=1), "-x PYTHONPATH")


def test_a_script_that_calls_mpirun(cluster, login, launch, image):
    script = "mpirun -np 4 -H a:2,b:2 python mpi_allreduce.py\n"
    login.write("work/run.sh", script)

    refused(launch("-H a:2 --sync sh run.sh", status=1), "with its `mpirun` changed to `hvdctr launch --image IMAGE`")
    changed = script.replace("mpirun", f"hvdctr launch --image {image} --runtime bwrap")
    assert_allreduce(login.run("sh", "-c", changed, cwd="work"), UID)
