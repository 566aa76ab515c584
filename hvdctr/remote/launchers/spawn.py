"""Runs a command once for each of a host's ranks, and exits when all have, or when one has failed.

    python3 spawn.py RANK,RANK... COMMAND...

It is started as a file of its own, under a reaper, which ends the ranks that are left.
"""

import os
import subprocess
import sys
from typing import List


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
            return os.WEXITSTATUS(status) or 128 + os.WTERMSIG(status)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
