"""The program of a job's pods on Kubernetes. It is mounted as a zip file.

    python3 pod.zip indexed|launcher|worker COMMAND...

A worker's pod runs sshd. The launcher's pod connects to each, runs mpirun, and hears from them what happens to their
ranks; either end notices if the other is lost. In an Indexed Job, the first pod is both.
"""

from pathlib import Path

SSH_PORT, CONTROL_PORT, TENSORBOARD_PORT = 2222, 2223, 6006
GIVEN = Path("/run/hvdctr-job")  # the job's Secret
PROGRAM = GIVEN / "pod.zip"
OWN = Path("/dev/shm/hvdctr-job-pod")  # the job's private folder: on a volume, so it is writable in any image
