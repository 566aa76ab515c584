"""A build's output: hidden unless it is asked for, or a step fails."""

import collections
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hvdctr.core import report
from hvdctr.core.errors import HvdctrError
from hvdctr.images.build.pace import Pace
from hvdctr.remote.common.reaping import hold_lifeline, reaper_command

_TAIL_LINES = 25


class BuildLog:
    def __init__(self, verbose: bool, usual_seconds: float = 0) -> None:
        self._verbose, self.pace = verbose, Pace(usual_seconds)
        self._recent: collections.deque[bytes] = collections.deque(maxlen=200)

    def write(self, output: bytes) -> None:
        self._recent.append(output)
        if self._verbose:
            sys.stderr.buffer.write(output)
            sys.stderr.buffer.flush()

    @property
    def tail(self) -> str:
        text = "" if self._verbose else b"".join(self._recent).decode(errors="replace")
        return "\n".join(text.strip().splitlines()[-_TAIL_LINES:])

    def has_said(self, words: str) -> bool:
        return words.encode() in b"".join(self._recent)

    @contextlib.contextmanager
    def stage(self, title: str, usual_seconds: float = 0) -> Iterator[None]:
        self._recent.clear()
        report.note(title)
        started = time.monotonic()
        with self.pace.stage(usual_seconds):
            yield
        report.note(f"  took {time.monotonic() - started:.0f} s")

    def check(self, status: int, what: str) -> None:
        if status:
            fix = "mend the cause and build again: finished steps are cached, and --verbose shows all output"
            raise HvdctrError(f"{what} failed with status {status}", fix, detail=self.tail)

    def run(self, argv: Sequence[str], env: Mapping[str, str], stop: Sequence[str] = ()) -> int:
        """Run a program under a reaper, so that no daemon that a package starts outlives the build."""
        with tempfile.TemporaryDirectory(prefix="hvdctr-build-") as name:
            lifeline = Path(name, "lifeline")
            command = reaper_command(
                Path(name), "step", argv=argv, env=dict(env), cwd="/", stop=stop, lifeline=str(lifeline)
            )
            with hold_lifeline(lifeline) as held:
                pipe, merged, nothing = subprocess.PIPE, subprocess.STDOUT, subprocess.DEVNULL
                reaper = subprocess.Popen(command, stdin=nothing, stdout=pipe, stderr=merged, start_new_session=True)
                assert reaper.stdout
                try:
                    while output := os.read(reaper.stdout.fileno(), 1 << 16):
                        self.write(output)
                finally:
                    held.close()
                    reaper.stdout.close()
                    reaper.wait()
            return reaper.returncode
