"""How much of a build is left, from the time that its stages usually take and the time that they have taken here."""

import contextlib
import threading
import time
from collections.abc import Iterator

from hvdctr.core import report

_TELL_EVERY_SECONDS = 20


class Pace:
    def __init__(self, usual_seconds: float) -> None:
        """With 0, nothing is known of the build, and nothing is said."""
        self._ahead, self._usual, self._taken = usual_seconds, 0.0, 0.0

    def skip(self, usual: float) -> None:
        self._ahead -= usual

    def left(self, usual: float = 0, elapsed: float = 0) -> str:
        """In a stage that usually takes so long. One that overruns has nearly ended, and shows a slower machine."""
        slowness = (self._taken + _TELL_EVERY_SECONDS) / (self._usual + _TELL_EVERY_SECONDS)
        slowness = max(slowness, (self._taken + elapsed) / (self._usual + usual)) if usual else slowness
        tens = round((max(self._ahead * slowness - elapsed, (self._ahead - usual) * slowness)) / 10) or 1
        return f"about {tens // 6} min {tens % 6 * 10} s left".replace(" 0 min", "").replace(" 0 s", "")

    @contextlib.contextmanager
    def stage(self, usual: float) -> Iterator[None]:
        started, over = time.monotonic(), threading.Event()

        def tell() -> None:
            while True:
                report.note(f"  {self.left(usual, time.monotonic() - started)}")
                if over.wait(_TELL_EVERY_SECONDS):
                    return

        if usual and self._ahead > 0:
            threading.Thread(target=tell, daemon=True).start()
        try:
            yield
        finally:
            over.set()
        if usual:
            self._usual, self._taken = self._usual + usual, self._taken + time.monotonic() - started
            self.skip(usual)
