"""Reading real Pythons' stacks, and telling whether they make progress."""

import ast
import contextlib
import dis
import inspect
import os
import random
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
import traceback
import zipfile

import pytest

from hvdctr.launch import bundle
from hvdctr.remote.common import local_sockets, wire
from hvdctr.remote.common.reaper import descendants
from hvdctr.remote.inspection import line_tables, ras, stacks
from hvdctr.remote.inspection.progress import RankProgress
from hvdctr.remote.inspection.pythons import Pythons, Unreadable
from tests.harness import needs
from tests.harness.cluster import eventually

# Each prints the stack that Python itself sees, and then waits in native code with the interpreter's lock.
LAST = "(print(ascii([tuple(f)[:3] for f in traceback.extract_stack()]), flush=True), pause())"
CALLS = (
    "{}()",
    "list(\n\n{}() for _ in [1])",
    "sorted([1], key=lambda _: {}())",
    "type('C', (), dict(__init__=lambda self: {}()))()",
    "exec(compile('{}()', 'é€🐍.py', 'exec'))",
    "try:\n  1 / 0\n except Exception:\n  {}()",
    "for _ in range(2):\n  if _: {}()",
)


@pytest.fixture
def pythons(tmp_path):
    return Pythons(local_sockets.listen(tmp_path / "pythons"))


@contextlib.contextmanager
def started(code, python=sys.executable, **options):
    with subprocess.Popen([python, "-c", code], stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            process.said = process.stdout.readline()
            yield process
        finally:
            process.kill()


def program(seed):
    chance, text, last = random.Random(seed), "import ctypes, threading, traceback\n", LAST
    text += "pause = ctypes.PyDLL(None).pause\n"  # so that no frame is added once the stack has been printed
    text += "threading.Thread(target=threading.Event().wait).start()\n"
    for number in range(8):
        name = chance.choice(("f", "é", "Ω")) + str(number)
        padding = "\n" * chance.choice((0, 3, 200, 5000)) + " x = 1\n" * chance.choice((0, 2, 300))
        text, last = f"{text}def {name}():\n{padding} {last}\n", chance.choice(CALLS).format(name)
    return f"{text}if 1:\n {last}\n"


@pytest.mark.parametrize("python", ["ours", "python3.6", "python3.10", "python3.15"])
def test_a_stack_is_what_python_itself_sees(pythons, tmp_path, python):
    python = sys.executable if python == "ours" else needs.conda(python) / "bin" / python
    for seed in range(6):
        (tmp_path / "deep.py").write_text(program(seed))
        with started(
            "import deep", python, cwd=tmp_path, env={"LANG": "C.UTF-8", "PYTHONDONTWRITEBYTECODE": "1"}
        ) as it:
            expected = ast.literal_eval(it.said)
            if seed % 2:
                it.send_signal(signal.SIGSTOP)

            main, other = eventually(lambda it=it: (found := pythons.stacks(it.pid, True))[0][-1].line and found)

        assert [each[:3] for each in main] == expected
        assert [each.function for each in other[-2:]] == ["wait", "wait"]


def test_a_worker_whose_locale_is_ascii_can_send_any_stack(tmp_path):
    (tmp_path / "é.py").write_text("def é(): print(flush=True); input()  # €\né()")
    (tmp_path / "pod.zip").write_bytes(bundle.pod_program())
    worker = """
        import pathlib, sys
        from hvdctr_pod.remote.common import local_sockets, wire
        from hvdctr_pod.remote.inspection import pythons, stacks
        reader = stacks.Reader(pythons.Pythons(local_sockets.listen(pathlib.Path("s"))), stacks.Sources())
        wire.send(1, reader.process(int(sys.argv[1]), True))
    """
    with started("import é", cwd=tmp_path, stdin=subprocess.PIPE) as rank:
        argv = [needs.conda("python3.6") / "bin/python", "-c", textwrap.dedent(worker), str(rank.pid)]
        sent = subprocess.run(
            argv, cwd=tmp_path, env={"PYTHONPATH": "pod.zip"}, stdout=subprocess.PIPE, check=True
        ).stdout

    assert wire.take(bytearray(sent))[0].threads[0][-1][2:] == ("é", "def é(): print(flush=True); input()  # €")


def test_line_tables_agree_with_python():
    functions = (each for module in (traceback, zipfile, inspect) for each in vars(module).values())
    for code in (each.__code__ for each in functions if inspect.isfunction(each)):
        for offset, line in dis.findlinestarts(code):
            found = line_tables.line_at(offset, code.co_linetable, code.co_firstlineno, sys.version_info[1])
            assert line in (found, None)


@pytest.mark.parametrize("version", [6, 10, 11])
def test_any_bytes_give_a_line(version):
    chance = random.Random(version)
    for _ in range(300):
        assert isinstance(
            line_tables.line_at(chance.randrange(99), chance.randbytes(chance.randrange(9)), 1, version), int
        )


def test_a_process_that_runs_is_not_disturbed(pythons):
    code = "def f(n): return n < 2 or f(n - 1) + f(n - 2)\nprint(flush=True)\nwhile True: f(15)"
    with started(code) as process:
        seen = set()
        for _ in range(200):
            with contextlib.suppress(Unreadable):
                seen |= {each.function for each in pythons.stacks(process.pid)[0]}

        assert (seen, process.poll()) == ({"<module>", "f"}, None)


def test_where_memory_is_hidden_a_python_and_its_forks_hand_theirs_over(pythons, tmp_path, monkeypatch):
    def as_under_yama(path, *more, real=os.open):
        if str(path).endswith("/mem"):
            raise PermissionError
        return real(path, *more)

    def is_read(pid):
        with contextlib.suppress(Unreadable):
            return pythons.stacks(pid)[0][0].file == "<string>"
        return False

    monkeypatch.setattr(os, "open", as_under_yama)
    (tmp_path / "hooks.zip").write_bytes(bundle.content(audit=False))
    code = "import os, sys\nif pid := os.fork(): print(pid, flush=True)\nsys.stdin.read()"
    env = {"PYTHONPATH": str(tmp_path / "hooks.zip"), "HVDCTR_JOB": str(tmp_path)}

    with started(code, env=env, stdin=subprocess.PIPE) as process:
        eventually(lambda: is_read(process.pid) and is_read(int(process.said)))
    with started(code, stdin=subprocess.PIPE) as process, pytest.raises(Unreadable, match="sitecustomize"):
        pythons.stacks(process.pid)


@pytest.mark.parametrize(
    ("moves", "code"),
    [
        (False, "threading.Event().wait()"),
        (False, "time.sleep(99)"),
        (False, "subprocess.Popen(['cat'], stdin=subprocess.PIPE).wait(99)"),  # which polls
        (True, "for step in range(9999): time.sleep(0.01)"),
        (True, "def train(step=0):\n while True: step += 1; time.sleep(0.01)\ntrain()"),
        (True, "for step in range(1000, 9999): time.sleep(0.01)"),
        (True, "while True: time.step = getattr(time, 'step', 0) + 1; time.sleep(0.01)"),
        (
            True,
            "def train():\n for step in range(1000, 9999): time.sleep(0.01)\nthreading.Thread(target=train).start()",
        ),
        (True, "import asyncio\nasync def train():\n while True: await asyncio.sleep(0.01)\nasyncio.run(train())"),
        (True, "import pdb\ntry: 1 / 0\nexcept Exception: pdb.post_mortem()"),
        (True, "subprocess.run(['sh', '-c', 'while [ -e /proc/$PPID ]; do :; done'])"),
        (False, "subprocess.Popen(['sh', '-c', 'while [ -e /proc/$PPID ]; do :; done']); held.acquire()"),
        (True, "exec(compile('hashlib.pbkdf2_hmac(\"sha1\", b\"\", b\"\", 10**9)', '/horovod/train.py', 'exec'))"),
        (True, "hashlib.pbkdf2_hmac('sha1', b'', b'', 10**9)"),
        (True, "threading.Thread(target=hashlib.pbkdf2_hmac, args=('sha1', b'', b'', 10**9)).start(); time.sleep(99)"),
        (True, "out = open('/dev/null', 'wb', 0)\nwhile out.write(bytes(1 << 16)): time.sleep(0.01)"),
    ],
)
def test_what_is_progress(pythons, moves, code):
    def looks():
        before = progress.moved_at
        time.sleep(0.08)
        progress.look([process.pid, *descendants(process.pid)])
        return progress.moved_at > before

    start = "import hashlib, subprocess, threading, time; (held := threading.Lock()).acquire(); print(flush=True)"
    with started(f"{start}\n{code}", stdin=subprocess.PIPE) as process:
        progress = RankProgress(pythons)
        eventually(lambda: not looks(), 10) if not moves else [looks() for _ in range(4)]

        assert any(looks() for _ in range(20 if moves else 3)) == moves


def test_a_source_file_that_hangs_costs_only_its_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(stacks, "_SOURCE_SECONDS", 0.05)
    sources, back = stacks.Sources(), threading.Event()
    monkeypatch.setattr(os.path, "isfile", lambda _: back.wait())

    assert [sources.read(__file__) for _ in range(2)] == [([], 0)] * 2

    back.set()
    eventually(lambda: sources.read(__file__)[0])


def test_nccl_is_asked_only_if_a_rank_alone_listens():
    """NCCL needs a GPU, so this speaks its protocol as src/ras/client_support.cc does."""
    nccl = """
        import os, socket
        server = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"][10:])), reuse_port=True)
        print(flush=True)
        while True:
            with server.accept()[0] as link, link.makefile("r") as asked:
                assert [next(asked).upper() for _ in "12"] == ["TIMEOUT 1\\n", "VERBOSE STATUS\\n"]
                link.sendall(b"OK\\n#0-0 (1) MISMATCH\\n")
    """
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        env = {"NCCL_RAS_ADDR": f"localhost:{other.getsockname()[1]}"}
        with started("print(flush=True); input()", env=env, stdin=subprocess.PIPE) as without:
            assert ras.status([without.pid]) == ""
        with started(textwrap.dedent(nccl), env=env) as rank:
            assert "NCCL_RAS_ADDR" in ras.status([rank.pid])
            other.close()

            assert ras.status([rank.pid]) == "#0-0 (1) MISMATCH"
