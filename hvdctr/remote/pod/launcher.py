"""The launcher's pod: it waits for the workers, and runs mpirun."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from typing import Any, Dict, List

from . import CONTROL_PORT, GIVEN, OWN, PROGRAM, SSH_PORT
from .common import fail, kept_alive, obstacle, saved, say, start_board
from .listener import Listener

_RANKS_SECONDS = 120  # for mpirun to start one, once all pods are up


def _gather(names: List[str], settings: Dict[str, Any]) -> Dict[socket.socket, str]:
    """A pod's name resolves only some time after it has started."""
    problems = []
    links, started, told = {}, time.monotonic(), False
    for name in names:
        pod = name.partition(".")[0]
        while True:
            with contextlib.suppress(OSError):
                link = socket.create_connection((name, CONTROL_PORT), 5)
                link.sendall((GIVEN / "token").read_bytes())
                answer = link.makefile("rb").readline().decode(errors="replace")
                if answer.strip():
                    problems.append(f"{pod}: {answer.strip()}")
                if answer:
                    links[kept_alive(link, settings["host_timeout"])] = pod
                    break
            if time.monotonic() > started + settings["start_timeout"]:
                fix = "see why it does not run with `hvdctr get`, and that no NetworkPolicy parts the pods"
                fail(f"{pod}: it has not answered within {settings['start_timeout']} s", fix)
            if not told and time.monotonic() > started + 15:
                say(f"waiting for {pod}")
                told = True
            time.sleep(0.3)
    for problem in problems:
        fail(*problem.rpartition("\t")[::2])
    return links


def launch(settings: Dict[str, Any], with_ranks: bool) -> None:
    links = _gather(settings["workers"][with_ranks:], settings)
    problem = obstacle(settings, ["mpirun"] + ["ssh"] * bool(links))
    if problem:
        fail(*problem.rpartition("\t")[::2])
    if settings["tensorboard"] and with_ranks:
        start_board(settings["logdir"])
    elif settings["tensorboard"]:  # where the first rank writes
        next(iter(links)).sendall(b".")
    hosts = ["localhost"] * with_ranks + [link.getpeername()[0] for link in links]
    ssh = f"-p {SSH_PORT} -F /dev/null -i {OWN}/key -oBatchMode=yes -oStrictHostKeyChecking=yes -oCheckHostIP=no"
    ssh += f" -oHostKeyAlias=worker -oUserKnownHostsFile={GIVEN}/known_hosts"
    argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{settings['slots']}" for host in hosts)]
    argv += ["--mca", "plm_rsh_args", ssh, *settings["mpirun"]]
    listener, status = Listener(links, settings), 0
    patience = min(settings["start_timeout"], _RANKS_SECONDS + len(hosts))
    for count in settings["counts"]:
        line = [*argv, "-np", str(count), sys.executable, str(PROGRAM), "rank"]
        status = status or _run_with_retries(line, listener, patience, settings["retry"])
    listener.conclude(succeeded=not status)
    if status:
        fact = f"mpirun exited with status {status}"
        with contextlib.suppress(FileNotFoundError):
            fact = (OWN / "failure").read_text()
        fail(fact, "see the output above", status)


def _run_with_retries(argv: List[str], listener: Listener, patience: int, retries: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        (OWN / "failure").unlink()
    status = _run_mpirun(argv, listener, patience)
    while status and retries:
        say(f"warning: the job failed with status {status}, and is run again")
        status, retries = _run_with_retries(argv, listener, patience, 0), retries - 1
    return status


def _run_mpirun(argv: List[str], listener: Listener, patience: int) -> int:
    """It would wait for ever for a daemon that cannot call back."""
    deadline = time.monotonic() + patience
    mpirun = subprocess.Popen(argv, env=saved()["environment"], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)

    def pass_on() -> None:
        assert mpirun.stderr
        for line in mpirun.stderr:
            if line.startswith(b"failed: ") and not (OWN / "failure").exists():
                (OWN / "failure").write_bytes(line.partition(b" ")[2].strip())
            os.write(2, line)

    reader = threading.Thread(target=pass_on, daemon=True)
    reader.start()
    while True:
        status = mpirun.poll()
        lost = listener.listen(1 if status else 0.1) if status != 0 else None
        if lost:
            mpirun.terminate()
            fail(f"{lost}: the pod was lost", "see with `hvdctr get` whether it was evicted or ran out of memory")
        if status is not None:
            reader.join(2)
            return status if status >= 0 else 128 - status
        if not listener.has_begun and time.monotonic() > deadline:
            mpirun.terminate()
            fact = f"no rank has started within {patience} s: the other pods' daemons may be unable to call back"
            fail(fact, "let the job's pods reach each other on all ports, in any NetworkPolicy or firewall")
