"""A user at a terminal."""

import contextlib
import fcntl
import os
import select
import struct
import subprocess
import termios
import time


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self._unread = fd, process, ""

    def type(self, text):
        os.write(self.fd, text.encode())

    def resize(self, rows, columns):
        fcntl.ioctl(self.fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def expect(self, text, seconds=60):
        """Gives all that was shown since the last call, up to this text."""
        deadline = time.monotonic() + seconds
        while text not in self._unread:
            assert select.select([self.fd], [], [], max(deadline - time.monotonic(), 0))[0], self._unread
            self._unread += os.read(self.fd, 4096).decode(errors="replace")
        shown, _, self._unread = self._unread.partition(text)
        return shown

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self.fd)[3] & termios.ECHO)


@contextlib.contextmanager
def running(argv, **options):
    ours, theirs = os.openpty()
    argv = ["setsid", "--ctty", *map(str, argv)]
    Terminal(ours, None).resize(30, 150)
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, stderr=theirs, **options) as process:
        try:
            yield Terminal(ours, process)
        finally:
            os.close(ours)  # which hangs it up
            os.close(theirs)
