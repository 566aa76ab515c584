"""The program of a job's pods on Kubernetes. It is mounted as a zip file.

    python3 pod.zip indexed|launcher|worker COMMAND...
    python3 pod.zip connect        joins stdin and stdout to the launcher's socket, for `hvdctr stacks` and the like
    python3 pod.zip board LOGDIR   runs a TensorBoard

The launcher's pod connects to each worker's, has it start Open MPI's daemon or else its ranks, and hears from it what
happens to them; either end notices if the other is lost. In an Indexed Job, the first pod is both.
"""

from pathlib import Path

CONTROL_PORT, TENSORBOARD_PORT = 2223, 6006
REPLACE_ME = 199  # the exit status of a pod that is told to end, and whose place another can take
GIVEN = Path("/run/hvdctr-job")  # the job's Secret
PROGRAM = GIVEN / "pod.zip"
OWN = Path("/dev/shm/hvdctr-job-pod")  # the job's private folder: on a volume, so it is writable in any image
SOCKET, HANG, ATTEMPTS = OWN / "controller.socket", OWN / "hang", OWN / "attempts.json"  # in the launcher's pod
