"""What is particular to Apptainer, and SIF files. The tests that take `runtime` have the rest."""

import contextlib
import itertools
import json

import pytest

from tests.cluster.conftest import assert_allreduce, need_runtime
from tests.harness import hardware, needs
from tests.harness.cluster import HOME, PATH, UID
from tests.harness.command import refused

pytestmark = pytest.mark.xdist_group("sif")
ODD = "$(touch /tmp/ran) `id` 'a' \"b\", c=d \\"
DEFINITION = """\
Bootstrap: localimage
From: {base}
%environment
    export PLAIN="a b"
    export PATH=/opt/mine/bin:$PATH
%post -c /bin/sh
    echo 'export MADE=$(echo by a shell)' >>$APPTAINER_ENVIRONMENT
    rm /etc/rc /etc/environment
"""


@pytest.fixture
def launch(cluster, login, image):
    def launch(line, *more, runtime="apptainer", image=image, **options):
        line = f"launch --image {image} --runtime {need_runtime(cluster, runtime)} {line}"
        return login.hvdctr(line, *more, cwd="work", **options)

    return launch


def with_setting(host, line):
    """The site's apptainer.conf, with one more line."""
    file = needs.conda("apptainer") / "etc/apptainer/apptainer.conf"
    kept = f"grep -v '^{line.partition('=')[0]}' {file}"
    return host.changed(f"({kept}; echo {line}) >/run/site.conf; mount --bind /run/site.conf {file}", f"umount {file}")


def test_auto_takes_it_under_either_name_where_nothing_else_works(cluster, login, image):
    need_runtime(cluster, "apptainer")
    with contextlib.ExitStack() as broken:
        for name, program in itertools.product("ab", ("docker", "bwrap", "enroot-nsenter")):
            broken.enter_context(cluster[name].having(program, "#!/bin/sh\nexit 1\n"))

        assert login.hvdctr(f"start-worker --image {image} -H a,b", cwd="work").stdout.count("(apptainer)") == 2

    assert_allreduce(login.hvdctr("launch -H a:2,b:2 python mpi_allreduce.py", cwd="work"), UID)


def test_variables_stay_text_and_nothing_of_the_hosts_leaks_in(cluster, launch):
    host = cluster["a"]
    host.write(".local/lib/python3.11/site-packages/leaked.py", "")
    defaults = f"APPTAINERENV_PYTHONPATH={HOME}/.local/lib/python3.11/site-packages APPTAINER_CONTAINALL=1 FROM_HOST=1"
    look = (
        "import importlib.util as u, json, os; "
        "print(json.dumps([os.environ['ODD'], os.getenv('FROM_HOST'), os.getenv('PYTHONPATH'), u.find_spec('leaked'), "
        f"os.listdir('{HOME}'), os.readlink('/proc/self/ns/ipc')]))"
    )

    with host.changed(f"echo export {defaults} >{HOME}/.bashrc", f"rm {HOME}/.bashrc"):
        done = launch("-H a -x", f"ODD={ODD}", "python", "-c", look)

    ipc = host.run("readlink", "/proc/self/ns/ipc").stdout.strip()
    assert json.loads(done.stdout[4:]) == [ODD, None, None, None, ["work"], ipc]
    host.run("rm", "-r", ".local/lib")


def test_gpus_and_rdma_devices_where_the_site_gives_a_minimal_dev(cluster, launch):
    host = cluster["a"]
    look = "echo $CUDA_VISIBLE_DEVICES /dev/infiniband/*; nvidia-smi --query-gpu=index,uuid --format=csv,noheader"

    with hardware.gpus(host, 2), hardware.rdma(host, with_device=True), with_setting(host, "mount dev = minimal"):
        done = launch(
            "-H a:1 --gpu-ids 1 sh -c", f"{look} | wc -l; python -c 'import ctypes; ctypes.CDLL(\"libcuda.so.1\")'"
        )

    assert done.stdout == "[0] GPU-a1 /dev/infiniband/uverbs0\n[0] 2\n"


@pytest.mark.parametrize("setting", ["allow container dir", "user bind control"])
def test_a_site_that_forbids_what_we_need(cluster, launch, setting):
    with with_setting(cluster["a"], f"{setting} = no"):
        refused(launch("-H a true", status=1), "a: this site's Apptainer", f"{setting} = yes")

    assert cluster.leftovers() == []


def test_a_mount_below_a_link_and_below_another_mount(cluster, launch):
    cluster["a"].write("work/outer/mine", "outer\n")
    mounts = f"--mount {HOME}/work/outer:/var/run/data --mount {HOME}/work/allreduce.py:/var/run/data/deep/file:ro"

    done = launch(f"-H a {mounts} sh -c", "cat /run/data/mine; test -s /run/data/deep/file")

    assert done.stdout == "[0] outer\n"
    assert not cluster["a"].path("/run/data").exists()


@pytest.fixture(scope="module")
def ours(hosts, tiny_image):
    need_runtime(hosts, "apptainer")
    steps = json.dumps([{"env": {"ODD": ODD.replace("$", "")}}])
    hosts["login"].write("sif.yaml", f"version: 1\nbase: {tiny_image}\nsteps: {steps}\n")
    hosts["login"].hvdctr("build sif.yaml -o /home/shared/ours.sif", env={"HVDCTR_HOME": "/tmp/sif"})
    hosts["login"].run("rm", "-rf", "/tmp/sif", "sif.yaml")
    return "/home/shared/ours.sif"


@pytest.fixture(scope="module")
def apptainer(hosts):
    """Runs it on a host of its own. To unpack a SIF file it mounts a new /proc, which the others' do not allow."""
    prefix = needs.conda("apptainer")
    desk = hosts.add("desk", exposed=[prefix])
    del hosts.hosts["desk"]
    desk.run("mount", "--bind", "--mkdir", prefix, "/run/apptainer", root=True)  # a build hides /root
    yield lambda *words: desk.run("apptainer", *words, env={"PATH": f"{PATH}:/run/apptainer/bin"}).stdout
    desk.stop()


@pytest.fixture(scope="module")
def theirs(hosts, apptainer, ours):
    """Built by Apptainer, with none of the files that hvdctr and enroot read."""
    (hosts.shared / "theirs.def").write_text(DEFINITION.format(base=ours))
    quickly = ["--ignore-subuid", "--ignore-fakeroot-command", "--mksquashfs-args", "-comp zstd -Xcompression-level 1"]
    apptainer("build", *quickly, "/home/shared/theirs.sif", "/home/shared/theirs.def")
    return "/home/shared/theirs.sif"


def test_apptainer_runs_a_sif_that_we_wrote(apptainer, ours):
    assert apptainer("exec", "--unsquash", ours, "sh", "-c", 'printf %s "$ODD"') == ODD.replace("$", "")
    assert "FS (Squashfs/*System/amd64)" in apptainer("sif", "list", ours)


@pytest.mark.thorough(runtime=["docker", "bwrap"])
def test_we_run_a_sif_that_apptainer_built(launch, theirs, runtime):
    done = launch("-H a sh -c", 'echo "$PLAIN, ${PATH%%:*}, $MADE"', runtime=runtime, image=theirs)

    assert done.stdout == "[0] a b, /opt/mine/bin, by a shell\n"
