"""Which part this process plays."""

import os
import signal
import sys

from . import launcher, rank, worker
from .common import given, prepare, saved, start_board


def main(role: str, *command: str) -> None:
    if role == "login":
        os.execve("/bin/sh", ["sh", "-c", os.environ.get("SSH_ORIGINAL_COMMAND", "")], saved()["environment"])
    if role == "rank":
        rank.run()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # a first process has no default
    if role == "board":
        sys.exit(start_board(command[0]).wait())
    prepare(list(command))
    settings = given("settings")
    if role == "launcher" or (role == "indexed" and os.environ["JOB_COMPLETION_INDEX"] == "0"):
        launcher.launch(settings, with_ranks=role == "indexed")
    else:
        worker.work(settings)
