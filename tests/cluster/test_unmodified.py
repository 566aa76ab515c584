"""An NGC image as it comes: no sshd and no ssh client. The hosts lend it theirs."""

import contextlib
import os
import shutil

import pytest

from tests.cluster.conftest import assert_allreduce
from tests.harness import needs, standin
from tests.harness.cluster import UID, find
from tests.harness.command import hvdctr, output, refused

pytestmark = pytest.mark.xdist_group("tiny-ngc")
FILE = "nvidia+tensorflow+23.03-tf1-py3.sqsh"


@pytest.fixture(scope="module")
def unmodified(hosts, tiny_ngc, tmp_path_factory):
    """The tiny stand-in, imported by enroot; or by hvdctr, on a machine without enroot."""
    scratch = tmp_path_factory.mktemp("unmodified")
    source = f"docker://{tiny_ngc.address}#nvidia/tensorflow:23.03-tf1-py3"
    if find("enroot"):
        output("enroot", "import", source, cwd=hosts.shared, env=os.environ | standin.enroot_env(scratch))
    else:
        hvdctr(f"import {source}", cwd=hosts.shared, env={"HVDCTR_HOME": str(scratch)})
    shutil.rmtree(scratch)
    yield f"/home/shared/{FILE}"
    (hosts.shared / FILE).unlink()


@pytest.fixture(params=["Debian's", "10"])
def openssh(request, cluster):
    """Gives the words by which the hosts' sshd and ssh name their version."""
    with contextlib.ExitStack() as undo:
        for name in ("ssh", "sshd") if request.param == "10" else ():
            for link in (cluster[host].folder / "bin" / name for host in "ab"):
                link.symlink_to(needs.conda("openssh10") / "bin" / name)
                undo.callback(link.unlink)
        version = cluster["a"].run("ssh", "-V").stderr.split()[0].rstrip(",")
        assert request.param != "10" or version.startswith("OpenSSH_10.")
        yield version.partition("p1")[0]


@pytest.mark.fault(6, 7, 21)
@pytest.mark.thorough(runtime=["docker"])
@pytest.mark.thorough(runtime=["enroot"], openssh=["10"])
@pytest.mark.thorough(runtime=["bwrap"], openssh=["Debian's"])
def test_one_command(login, unmodified, runtime, openssh):
    done = login.hvdctr(
        f"launch --image {unmodified} --runtime {runtime} -H a:2,b:2 python mpi_allreduce.py", cwd="work"
    )

    assert_allreduce(done, UID)
    assert standin.BANNER not in done.stdout


@pytest.mark.parametrize("root", [False, True], ids=["user", "root"])
@pytest.mark.thorough(root=[True])
def test_a_lasting_worker(cluster, login, unmodified, openssh, root):
    needs.runtime("bwrap")
    where = {"root": root, "cwd": "/"}
    login.hvdctr(f"start-worker -H a -p 6655 --runtime bwrap --image {unmodified} --mount /home/shared", **where)

    done = login.hvdctr("launch -H a -p 6655 sh -c 'id -u; ssh -V 2>&1; ls /usr/sbin/sshd'", status=2, **where)

    assert done.stdout.startswith(f"[0] {0 if root else UID}\n[0] {openssh}")
    assert openssh in login.run("bash", "-c", "head -1 </dev/tcp/a/6655").stdout


def test_where_tmp_forbids_programs(cluster, login, unmodified):
    needs.runtime("bwrap")
    with cluster["a"].small_disk(f"/tmp/hvdctr-{UID}", "50m", "noexec"):
        done = login.hvdctr(f"launch --image {unmodified} --runtime bwrap -H a,b hostname", cwd="work")

    assert sorted(done.stdout.splitlines()) == ["[0] a", "[1] b"]


def test_a_host_with_no_sshd_to_lend(cluster, login, bare_image):
    needs.runtime("bwrap")
    login.run("mount", "--bind", "/dev/null", find("sshd"), root=True)
    try:
        done = login.hvdctr(f"start-worker --runtime bwrap --image {bare_image}", status=1)
    finally:
        login.run("umount", find("sshd"), root=True)

    refused(done, "the image has no sshd, and this host has none to lend it", "hvdctr build")
