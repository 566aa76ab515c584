"""The program of a job's pods on Kubernetes. It is mounted as a zip file, and imports nothing else of ours.

    python3 pod.zip indexed|launcher|worker COMMAND...

A worker runs sshd. The launcher connects to each, runs mpirun, and tells them when that has ended; either end notices
if the other is lost. In an Indexed Job, the first pod is both. `login` and `rank` are what sshd and mpirun start.
"""

from pathlib import Path

SSH_PORT, CONTROL_PORT, BOARD_PORT = 2222, 2223, 6006
GIVEN = Path("/run/hvdctr-job")  # the job's Secret
PROGRAM, WORKLOADS = GIVEN / "pod.zip", GIVEN / "workloads.zip"
OWN = Path("/dev/shm/hvdctr")  # a volume, so it is writable in any image
