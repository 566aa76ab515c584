"""A TensorBoard beside a job, in the primary's container."""

import os
import shutil
import subprocess
from typing import List, Optional

from ..common import network
from ..common.errors import HvdctrError
from ..common.session import Session

# Its secret path is not to show in `ps`.
_MAIN = (
    "import os, sys; sys.argv += ['--path_prefix', os.environ['HVDCTR_BOARD_PATH']]; "
    "from tensorboard.main import run_main; run_main()"
)


def start(session: Session, logdir: str, path: str, within: Optional[List[int]]) -> int:
    """It ends with the job. Returns its port, on which it answers some seconds later."""
    if not shutil.which("tensorboard"):
        raise HvdctrError("the container has no tensorboard", "install it in the image, or leave out --tensorboard")
    port, job = network.free_port(session, within), session.state["job"]
    session.state["environment"]["HVDCTR_BOARD_PATH"] = path
    argv = ["python3", "-c", _MAIN, "--logdir", os.path.abspath(logdir), "--host", "0.0.0.0", "--port", str(port)]
    command = job.reaper("board", argv)
    del session.state["environment"]["HVDCTR_BOARD_PATH"]
    subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True)
    return port
