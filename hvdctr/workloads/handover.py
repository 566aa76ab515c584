"""Handing a Python's memory to its worker's agent, so that its stack can be read where Yama would forbid that.

A process may always open its own, and the kernel asks no more questions of whoever is handed that descriptor.
"""

import _socket
import os
import sys

SOCKET = "pythons"  # in the job's private folder


def install() -> None:
    _hand_over()
    if sys.version_info >= (3, 7):
        os.register_at_fork(after_in_child=_hand_over)


def _hand_over() -> None:
    opened = []
    try:
        opened.append(os.open(os.environ["HVDCTR_JOB"], os.O_RDONLY))  # a socket's path must be short
        opened.append(os.open("/proc/self/mem", os.O_RDONLY))
        link = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            link.setblocking(False)
            link.connect(f"/proc/self/fd/{opened[0]}/{SOCKET}")
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, opened[1].to_bytes(4, sys.byteorder)
            link.sendmsg([b"."], [rights])
        finally:
            link.close()
    except (OSError, KeyError):  # a job can do without being looked into
        pass
    for fd in opened:
        os.close(fd)
