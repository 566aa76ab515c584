"""Runs one command, and sees to it that nothing the command started outlives it.

    python3 reaper.py SETTINGS.json

The reaper is a subreaper, so daemons such as orted stay its descendants. It ends them all when the command exits,
when it gets SIGTERM, or when its lifeline is cut. It is started as a file of its own and imports nothing of ours.

Settings: argv, env and cwd of the command, and optionally
  lifeline  a FIFO; the reaper ends everything once nobody has it open for writing
  linger    wait for the command's descendants too, for a command that puts itself in the background
  tether    end everything once nobody reads the reaper's output, as when its ssh login has gone
  patience  after a SIGTERM, wait this many seconds for the lifeline to be cut: Slurm sends one to every process.
            If the command ends first and leaves descendants, wait a moment for that SIGTERM.
  terminal  make stdin the command's controlling terminal, and hang it up at the end
  stop      a command that ends what is no descendant: a Docker container
  touch     files whose times are to show that the command still runs
  record    a file that is to hold the command's process identity
  remove    folders to remove if the lifeline was cut, since their owner may be dead
  remove_matching  a glob pattern for more of those
  unless    a folder of the user's files among those; they all stay if it is not empty
"""

import contextlib
import ctypes
import glob
import json
import os
import resource
import select
import shutil
import signal
import subprocess
import sys
import time
from typing import Any, Dict, List, Optional

GRACE_SECONDS = 3.0
SWEEP_SECONDS = 2.0  # for Slurm's SIGTERM to reach all processes of a job
_TOUCH_SECONDS = 300
_KILL_SECONDS = 10.0
_PR_SET_CHILD_SUBREAPER = 36


def _status(pid: int) -> List[bytes]:
    """The fields of /proc/PID/stat from the state on; none for a process that has gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stream:
            return stream.read().rpartition(b")")[2].split()
    except OSError:
        return []


def identity(pid: int) -> Optional[str]:
    """A name for a live process that no later process with the same pid will have."""
    fields = _status(pid)
    if not fields or fields[0] == b"Z":
        return None
    with open("/proc/sys/kernel/random/boot_id") as stream:
        boot = stream.read().strip()
    return f"{pid} {int(fields[19])} {boot} {os.readlink('/proc/self/ns/pid')}"


def live_pid(name: str) -> Optional[int]:
    """The pid behind an identity, if that very process still runs."""
    pid = name.partition(" ")[0]
    return int(pid) if pid.isdigit() and identity(int(pid)) == name else None


def is_stopped(pid: int) -> bool:
    return _status(pid)[:1] == [b"T"]


def children_by_parent() -> Dict[int, List[int]]:
    children: Dict[int, List[int]] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        fields = _status(pid)
        if fields:
            children.setdefault(int(fields[1]), []).append(pid)
    return children


def descendants(root: int, children: Optional[Dict[int, List[int]]] = None) -> List[int]:
    children = children_by_parent() if children is None else children
    found = children.pop(root, [])
    for pid in found:
        found.extend(children.pop(pid, []))
    return found


def signal_all(pids: List[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _holds_anything(folder: Optional[str]) -> bool:
    return bool(folder and os.path.isdir(folder) and os.listdir(folder))


def _take_terminal() -> None:
    os.setsid()
    os.close(os.open(os.ttyname(0), os.O_RDWR))  # the first that a session's leader opens becomes its own


class _Reaper:
    def __init__(self, settings: Dict[str, Any]) -> None:
        self.settings = settings
        self.child = 0
        self.exit_status: Optional[int] = None
        self.told_to_stop = False
        self.wakeup, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(write_end)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_stop)
        lifeline = settings.get("lifeline")
        self.lifeline = [os.open(lifeline, os.O_RDONLY | os.O_NONBLOCK)] if lifeline else []

    def _on_stop(self, *_: Any) -> None:
        self.told_to_stop = True

    def _lifeline_cut(self) -> bool:
        try:
            return any(not os.read(fd, 1) for fd in self.lifeline)
        except BlockingIOError:
            return False

    def _sleep(self, also: List[int], seconds: float) -> None:
        poller = select.poll()
        for fd in (self.wakeup, *also):
            poller.register(fd, select.POLLIN)
        if self.settings.get("tether") and not self.told_to_stop:
            poller.register(1, 0)
        if 1 in dict(poller.poll(seconds * 1000)):
            self.told_to_stop = True
        with contextlib.suppress(BlockingIOError):
            os.read(self.wakeup, 4096)

    def _reap(self) -> bool:
        """Collect the dead, and say whether any descendant is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self.child:
                self.exit_status = 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _be_patient(self) -> None:
        """Slurm signals one process after another, so the command may have ended of it before our turn has come."""
        started, patience = time.monotonic(), self.settings.get("patience", 0)
        while self._reap() and not self._lifeline_cut():
            was_told = self.told_to_stop or self.exit_status == 128 + signal.SIGTERM
            if time.monotonic() >= started + (patience if was_told else min(patience, SWEEP_SECONDS)):
                return
            self._sleep(self.lifeline, 0.1)

    def _end_descendants(self) -> None:
        if not self._reap():
            return
        started = time.monotonic()
        pids = descendants(os.getpid())
        signal_all(pids, signal.SIGHUP if self.settings.get("terminal") else signal.SIGTERM)
        signal_all(pids, signal.SIGCONT)
        while self._reap() and time.monotonic() < started + GRACE_SECONDS + _KILL_SECONDS:
            if time.monotonic() > started + GRACE_SECONDS:
                signal_all(descendants(os.getpid()), signal.SIGKILL)
            self._sleep([], 0.05)

    def run(self) -> int:
        settings = self.settings
        try:
            before = _take_terminal if settings.get("terminal") else None
            process = subprocess.Popen(settings["argv"], env=settings["env"], cwd=settings["cwd"], preexec_fn=before)
        except OSError as error:
            print(f"cannot run {settings['argv'][0]}: {error.strerror}", file=sys.stderr, flush=True)
            return 127
        self.child = process.pid
        try:
            if settings.get("record"):
                with open(settings["record"], "w") as stream:
                    stream.write(identity(self.child) or "")
            while self._reap() and not self.told_to_stop and not self._lifeline_cut():
                if self.exit_status is not None and (self.exit_status or not settings.get("linger")):
                    break
                self._sleep(self.lifeline, _TOUCH_SECONDS)
                for path in settings.get("touch", []):
                    with contextlib.suppress(OSError):
                        os.utime(path)
            self._be_patient()
        finally:
            self._end_descendants()
            if settings.get("stop"):
                quiet = subprocess.DEVNULL
                subprocess.call(settings["stop"], env=settings["env"], cwd="/", stdout=quiet, stderr=quiet)
            if self._lifeline_cut() and not _holds_anything(settings.get("unless")):
                for folder in [*settings.get("remove", []), *glob.glob(settings.get("remove_matching", ""))]:
                    shutil.rmtree(folder, ignore_errors=True)
        return 128 + signal.SIGKILL if self.exit_status is None else self.exit_status


def raise_open_files_limit() -> None:
    """From Docker 29 on a container starts with 1024, which data loaders and NCCL's sockets use up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(max(soft, 1 << 16), hard), hard))


def main(settings_path: str) -> int:
    with open(settings_path, "rb") as stream:
        settings = json.loads(os.fsdecode(stream.read()))
    zero = ctypes.c_ulong(0)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), zero, zero, zero)
    # RDMA pins its buffers, and a login's soft limit is often far below the hard one.
    hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))
    raise_open_files_limit()
    return _Reaper(settings).run()


if __name__ == "__main__":
    os._exit(main(sys.argv[1]))  # a job waits for this, and nothing is buffered
