"""Runs a command once for each of a host's ranks, and exits when all have, or soon after one has failed.

    python3 spawn.py RANK,RANK... COMMAND...

It is started as a file of its own, under a reaper, which ends the ranks that are left.
"""

import os
import subprocess
import sys
import time
from typing import List

_LAST_WORDS_SECONDS = 1.0  # the rank that fails first is not always the one that was at fault


def main(listed: str, command: List[str]) -> int:
    running = {}
    for local_rank, rank in enumerate(listed.split(",")):
        env = dict(os.environ, RANK=rank, LOCAL_RANK=str(local_rank))
        process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL)
        running[process.pid] = rank, process
    while running:
        pid, status = os.wait()
        rank, _ = running.pop(pid)
        if os.WIFSIGNALED(status):  # the shell that would have reported the rank's end
            print(f"rank {rank} was killed by signal {os.WTERMSIG(status)}", file=sys.stderr)
        if status:
            deadline = time.monotonic() + _LAST_WORDS_SECONDS
            while any(each.poll() is None for _, each in running.values()) and time.monotonic() < deadline:
                time.sleep(0.02)
            return os.WEXITSTATUS(status) or 128 + os.WTERMSIG(status)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
