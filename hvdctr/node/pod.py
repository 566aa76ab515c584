"""The program of a job's pods on Kubernetes. It is mounted as a file, beside its settings, and imports nothing of ours.

    python3 pod.py indexed|launcher|worker COMMAND...

A worker runs sshd. The launcher connects to each, runs mpirun, and tells them when that has ended; either end notices
if the other is lost. In an Indexed Job, the first pod is both. `login` and `rank` are what sshd and mpirun start.
For a benchmark or an audit, the workers pass their ranks' notes to the launcher, which makes the report.
"""

import contextlib
import hmac
import importlib
import json
import os
import select
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Dict, List, NoReturn, Optional

SSH_PORT, CONTROL_PORT, BOARD_PORT = 2222, 2223, 6006
GIVEN = Path(__file__).parent
OWN = Path("/dev/shm/hvdctr")  # a volume, so it is writable in any image
_WORKLOADS = GIVEN / "workloads.zip"
_SYSTEM_PATH = "/usr/local/sbin:/usr/sbin:/sbin"
_IMAGE_FIX = "use an image with OpenSSH, Open MPI and TensorFlow, as `hvdctr build` makes"
_BOARD = (
    "import os, sys; sys.argv += ['--path_prefix', os.environ['HVDCTR_BOARD_PATH']]; "
    "from tensorboard.main import run_main; run_main()"
)


def _given(name: str) -> Any:
    return json.loads((GIVEN / f"{name}.json").read_bytes().decode())


def _say(text: str) -> None:
    os.write(2, f"{text}\n".encode(errors="replace"))


def _fail(fact: str, fix: str, status: int = 1) -> NoReturn:
    _say(f"error: {fact}\n  fix: {fix}")
    with contextlib.suppress(OSError):
        Path("/dev/termination-log").write_bytes(fact.encode(errors="replace"))
    sys.exit(status)


def _lack(needed: List[str]) -> Optional[str]:
    path = f"{os.environ.get('PATH', os.defpath)}:{_SYSTEM_PATH}"
    return next((name for name in needed if not shutil.which(name, path=path)), None)


def _prepare(command: List[str]) -> None:
    OWN.mkdir(mode=0o700, exist_ok=True)
    # The MPI Operator's settings are for its own logins.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("OMPI_MCA_orte_", "OMPI_MCA_plm_"))}
    files = {name: (GIVEN / name).read_text() for name in ("key", "host_key")}
    files["pod.json"] = json.dumps({"environment": environment, "folder": os.getcwd(), "command": command})
    for name, text in files.items():
        with os.fdopen(os.open(str(OWN / name), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as stream:
            stream.write(text)


def _saved() -> Any:
    return json.loads((OWN / "pod.json").read_text())


def _kept_alive(link: socket.socket, seconds: int) -> socket.socket:
    pause = -(-seconds // 100)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, pause), (socket.TCP_KEEPINTVL, pause)):
        link.setsockopt(socket.IPPROTO_TCP, option, value)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, seconds // pause)
    link.settimeout(None)
    return link


def _problem(settings: Dict[str, Any], programs: List[str]) -> str:
    """What keeps this pod from its work, and after a tab, the fix. Only the launcher reports it, so that all end."""
    with contextlib.suppress(OSError):
        said = " ".join(Path(settings["clone_error"]).read_text(errors="replace").split())
        return f"its clone failed: {said}\tsee that the pods reach the repository, and that --sync-image has git"
    lack = _lack(programs + ["tensorboard"] * settings["tensorboard"])
    return f"the image has no {lack}\t{_IMAGE_FIX}" if lack else ""


def _start_sshd() -> str:
    """Returns what is wrong, if anything is."""
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    settings = [
        f"Port={SSH_PORT}",
        f"HostKey={OWN}/host_key",
        f"AuthorizedKeysFile={GIVEN}/authorized_keys",
        f"ForceCommand={shlex.quote(sys.executable)} {__file__} login",
        "AuthenticationMethods=publickey",
        "DisableForwarding=yes",
        "PermitRootLogin=prohibit-password",
        "PidFile=none",
        "StrictModes=no",
        "UsePAM=no",
    ]
    program = shutil.which("sshd", path=f"{os.environ.get('PATH')}:{_SYSTEM_PATH}") or "sshd"
    argv = [program, "-De", "-f", "/dev/null", *(f"-o{each}" for each in settings)]
    sshd = subprocess.Popen(argv, stderr=subprocess.PIPE, universal_newlines=True, errors="replace")
    assert sshd.stderr
    said = []
    for line in sshd.stderr:
        if "Server listening" in line:
            threading.Thread(target=shutil.copyfileobj, args=(sshd.stderr, sys.stderr), daemon=True).start()
            return ""
        said.append(line.strip())
    return f"its sshd did not start: {' '.join(said)}\t{_IMAGE_FIX}"


def _open_notes() -> int:
    os.mkfifo(str(OWN / "notes"), 0o600)
    return os.open(str(OWN / "notes"), os.O_RDWR)


def _serve(launcher: socket.socket, notes: int, logdir: str) -> None:
    """Until the launcher has finished, and every note has gone to it."""
    while True:
        if notes in select.select([notes, launcher.fileno()], [], [])[0]:
            launcher.sendall(os.read(notes, 1 << 16))
        elif launcher.recv(1):  # it asks for TensorBoard
            start_board(logdir)
        else:
            return


class _Listener:
    """The launcher's end of the links to the workers, and of its own pod's notes."""

    def __init__(self, links: Dict[socket.socket, str], settings: Dict[str, Any]) -> None:
        self._links, self._settings, self._own = links, settings, _open_notes()
        self._notes: List[Any] = []
        if _WORKLOADS.exists():
            self._reader = _workload("notes").Reader()
        self._audit = _workload("reports.audit").Audit(settings["counts"][0]) if settings["audit"] else None

    def listen(self, seconds: float) -> Optional[str]:
        """Takes in all that has come. Returns a pod whose link has ended, if there is one."""
        sources: List[Any] = [self._own, *self._links]
        while True:
            ready, seconds = select.select(sources, [], [], seconds)[0], 0
            for source in ready:
                data = b""
                with contextlib.suppress(OSError):
                    data = os.read(source if source == self._own else source.fileno(), 1 << 16)
                if not data:
                    return self._links.pop(source)
                for note in self._reader.feed(self._links.get(source) or socket.gethostname(), data):
                    self._notes.append(note)
                    os.write(2, self._audit.hear(note).encode() if self._audit else b"")
            if not ready:
                return None

    def conclude(self, succeeded: bool) -> None:
        if not _WORKLOADS.exists():
            return
        for link in self._links:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)
        while self.listen(1 if self._links else 0) or self._links:
            pass
        if self._audit:
            os.write(2, self._audit.conclude(succeeded).encode())
        elif succeeded and self._settings["bench"]:
            self._report(**self._settings["bench"])

    def _report(self, name: str, limits: Any, as_json: bool, save: str, plot: str, **_: Any) -> None:
        latest = {(each["about"]["ranks"], each["rank"]): each for each in self._notes}  # after --retry
        arguments = name, list(latest.values()), self._settings["counts"], limits, as_json, save, plot
        text, findings = _workload("reports.bench").report(*arguments)
        sys.stdout.buffer.write(f"{text}\n".encode())
        sys.stdout.buffer.flush()
        wording, errors = _workload("reports.wording"), [each for each in findings if each["level"] == "error"]
        for each in (each for each in findings if each not in errors[:1]):
            _say(wording.worded(each))
        for each in errors:
            _fail(wording.stated(each), each["fix"])


def _workload(name: str) -> Any:
    sys.path[0] = str(_WORKLOADS)
    return importlib.import_module(f"hvdctr_workloads.{name}")


def _work(settings: Dict[str, Any]) -> None:
    problem, token = _problem(settings, ["sshd", "mpirun"]) or _start_sshd(), (GIVEN / "token").read_bytes()
    deadline, notes = time.monotonic() + settings["start_timeout"], _open_notes()
    with socket.socket() as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        server.bind(("", CONTROL_PORT))
        server.listen(16)
        while select.select([server], [], [], max(deadline - time.monotonic(), 0))[0]:
            with contextlib.suppress(OSError), server.accept()[0] as link:
                link.settimeout(5)
                if hmac.compare_digest(link.recv(len(token), socket.MSG_WAITALL), token):
                    link.sendall(f"{problem}\n".encode())
                    with contextlib.suppress(OSError):
                        _serve(_kept_alive(link, settings["host_timeout"]), notes, settings["logdir"])
                    return
    _fail(f"the launcher has not come within {settings['start_timeout']} s", "see why its pod does not run")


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
                    links[_kept_alive(link, settings["host_timeout"])] = pod
                    break
            if time.monotonic() > started + settings["start_timeout"]:
                fix = "see why it does not run with `hvdctr get`, and that no NetworkPolicy parts the pods"
                _fail(f"{pod}: it has not answered within {settings['start_timeout']} s", fix)
            if not told and time.monotonic() > started + 15:
                _say(f"waiting for {pod}")
                told = True
            time.sleep(0.3)
    for problem in problems:
        _fail(*problem.rpartition("\t")[::2])
    return links


def start_board(logdir: str) -> "subprocess.Popen[bytes]":
    argv = [sys.executable, "-c", _BOARD, "--logdir", logdir, "--host", "0.0.0.0", "--port", str(BOARD_PORT)]
    env = dict(os.environ, HVDCTR_BOARD_PATH=(GIVEN / "board").read_text())
    return subprocess.Popen(argv, env=env, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _launch(settings: Dict[str, Any], with_ranks: bool) -> None:
    links = _gather(settings["workers"][with_ranks:], settings)
    problem = _problem(settings, ["mpirun"] + ["ssh"] * bool(links))
    if problem:
        _fail(*problem.rpartition("\t")[::2])
    if settings["tensorboard"] and with_ranks:
        start_board(settings["logdir"])
    elif settings["tensorboard"]:  # where the first rank writes
        next(iter(links)).sendall(b".")
    hosts = ["localhost"] * with_ranks + [link.getpeername()[0] for link in links]
    ssh = f"-p {SSH_PORT} -F /dev/null -i {OWN}/key -oBatchMode=yes -oStrictHostKeyChecking=yes -oCheckHostIP=no"
    ssh += f" -oHostKeyAlias=worker -oUserKnownHostsFile={GIVEN}/known_hosts"
    argv = ["mpirun", "--allow-run-as-root", "-H", ",".join(f"{host}:{settings['slots']}" for host in hosts)]
    argv += ["--mca", "plm_rsh_args", ssh, *settings["mpirun"]]
    listener, status = _Listener(links, settings), 0
    for count in settings["counts"]:
        line = [*argv, "-np", str(count), sys.executable, __file__, "rank"]
        status = status or _run_with_retries(line, listener, settings["retry"])
    listener.conclude(succeeded=not status)
    if status:
        fact = f"mpirun exited with status {status}"
        with contextlib.suppress(FileNotFoundError):
            fact = (OWN / "failure").read_text()
        _fail(fact, "see the output above", status)


def _run_with_retries(argv: List[str], listener: _Listener, retries: int) -> int:
    with contextlib.suppress(FileNotFoundError):
        (OWN / "failure").unlink()
    status = _run_mpirun(argv, listener)
    while status and retries:
        _say(f"warning: the job failed with status {status}, and is run again")
        status, retries = _run_with_retries(argv, listener, 0), retries - 1
    return status


def _run_mpirun(argv: List[str], listener: _Listener) -> int:
    mpirun = subprocess.Popen(argv, env=_saved()["environment"], stdin=subprocess.DEVNULL, stderr=subprocess.PIPE)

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
            _fail(f"{lost}: the pod was lost", "see with `hvdctr get` whether it was evicted or ran out of memory")
        if status is not None:
            reader.join(2)
            return status if status >= 0 else 128 - status


def _pass_tagged(rank: "subprocess.Popen[bytes]", tag: bytes) -> bytes:
    """Until it exits, though a child of its may hold the pipe. Returns its last words.

    Each state of a progress bar becomes a line, since a pod's log keeps nothing else.
    """
    assert rank.stdout
    fd, held, words, deadline = rank.stdout.fileno(), b"", b"", float("inf")
    while True:
        if rank.poll() is not None:
            deadline = min(deadline, time.monotonic() + 1)
        readable = bool(select.select([fd], [], [], 0.5)[0])
        data = os.read(fd, 1 << 16) if readable else b""
        over = (readable and not data) or (time.monotonic() > deadline and len(data) < 1 << 16)
        words, lines = (words + data)[-(1 << 15) :], (held + data).splitlines(True)
        unfinished = lines and data and not over and not lines[-1].endswith(b"\n") and len(lines[-1]) < 1 << 16
        held = lines.pop() if unfinished else b""
        sys.stdout.buffer.write(b"".join(tag + line.rstrip(b"\r\n") + b"\n" for line in lines))
        sys.stdout.buffer.flush()
        if over:
            return words


def _rank() -> NoReturn:
    """mpirun's own --tag-output drops lines when many come at once."""
    saved, number = _saved(), os.environ["OMPI_COMM_WORLD_RANK"]
    env = {**os.environ, "PYTHONUNBUFFERED": "1", **_given("env")}
    if _WORKLOADS.exists():
        env["PYTHONPATH"] = ":".join(filter(None, [str(_WORKLOADS), env.get("PYTHONPATH")]))
        env["HVDCTR_NOTES"] = str(OWN / "notes")
    tag, name = f"[{number}] ".encode(), f"{socket.gethostname()}: rank {number}"
    try:
        rank = subprocess.Popen(
            saved["command"], env=env, cwd=saved["folder"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        _say(f"failed: {name} cannot run {saved['command'][0]!r}: {error.strerror}")
        sys.exit(127)
    told: List[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: told.append(number))
    words = _pass_tagged(rank, tag)
    status, followed = rank.wait(), b"Horovod has been shut down" in words
    last = b"".join(words.strip().splitlines()[-1:])
    if status and followed:
        time.sleep(5)  # or mpirun would kill the rank that went first, before it had said so
    elif status and not told:
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        _say(f"failed: {name} {how}" + (f": {last.decode(errors='replace')[:200]}" if last else ""))
    sys.exit(status if status >= 0 else 128 - status)


def main(role: str, *command: str) -> None:
    if role == "login":
        os.execve("/bin/sh", ["sh", "-c", os.environ.get("SSH_ORIGINAL_COMMAND", "")], _saved()["environment"])
    if role == "rank":
        _rank()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # a first process has no default
    if role == "board":
        sys.exit(start_board(command[0]).wait())
    _prepare(list(command))
    settings = _given("settings")
    if role == "launcher" or (role == "indexed" and os.environ["JOB_COMPLETION_INDEX"] == "0"):
        _launch(settings, with_ranks=role == "indexed")
    else:
        _work(settings)


if __name__ == "__main__":
    main(*sys.argv[1:])
