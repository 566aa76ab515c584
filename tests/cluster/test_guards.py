"""What a worker refuses, and what another user of a node can see."""

import os
import signal

from tests.cluster.conftest import need_runtime
from tests.harness.cluster import eventually

SSH = "ssh -F /dev/null -p 12345 -oBatchMode=yes -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
OWN_KEY = "-oIdentitiesOnly=yes -i .config/hvdctr/keys/id_ed25519"


def test_a_worker_takes_its_own_key_alone_and_forwards_nothing(login, start, runtime):
    start("-H a", runtime=runtime)

    def ssh(options, status):
        return login.run(*f"{SSH} {options}".split(), status=status)

    assert ssh(f"{OWN_KEY} a echo in", 0).stdout == "in\n"
    # This one opens the host itself. The server's answer lists the methods that it would take.
    assert "Permission denied (publickey)." in ssh("-i .ssh/id_ed25519 a true", 255).stderr
    assert "Permission denied (publickey)." in ssh("-oPreferredAuthentications=password a true", 255).stderr
    assert ssh(f"{OWN_KEY} root@a echo in", 255).stdout == ""
    assert "administratively prohibited" in ssh(f"{OWN_KEY} -W localhost:22 a", 255).stderr
    assert "forwarding failed" in ssh(f"{OWN_KEY} -oExitOnForwardFailure=yes -R 2222:localhost:22 a true", 255).stderr
    with login.started("ssh-agent", "-Da", "work/agent"):
        eventually(login.path("work/agent").exists)
        asked = f"{SSH} {OWN_KEY} -A a printenv SSH_AUTH_SOCK"
        assert login.run(*asked.split(), env={"SSH_AUTH_SOCK": "work/agent"}, status=1).stdout == ""


def test_another_user_finds_no_key_and_no_forwarded_value(cluster, login, image, runtime):
    line = f"hvdctr launch --image {image} --runtime {need_runtime(cluster, runtime)} -H a,b -x TOKEN sh -c"
    secrets = dict.fromkeys(("TOKEN", "NCCL_OWN", "OMPI_MCA_coll_own"), "s3cret")
    search = (
        "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ | grep -ac -e 's3cre[t]';"
        "grep -rlIs -D skip -e 's3cre[t]' -e 'PRIVATE KE[Y]' /tmp /dev/shm /home/*/.config /home/*/.local"
    )
    with login.started(*line.split(), "echo $TOKEN; sleep 600", cwd="work", env=secrets) as job:
        assert sorted(job.stdout.readline() for _ in "ab") == ["[0] s3cret\n", "[1] s3cret\n"]

        for host in (login, cluster["a"], cluster["b"]):
            stranger = ["setpriv", "--reuid=4343", "--regid=4343", "--clear-groups"]
            assert host.run(*stranger, "sh", "-c", search, root=True, cwd="/", status=None).stdout == "0\n"
        assert "/tmp/" in cluster["a"].run("sh", "-c", search, status=None).stdout  # the owner does find them

        os.kill(job.inner, signal.SIGINT)
        job.wait(30)
