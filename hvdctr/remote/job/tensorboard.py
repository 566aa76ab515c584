"""A TensorBoard beside a job, in the primary's container."""

import os
from typing import List

PATH_VARIABLE = "HVDCTR_TENSORBOARD_PATH"  # its secret path, which is not to show in `ps`
_MAIN = (
    f"import os, sys; sys.argv += ['--path_prefix', os.environ['{PATH_VARIABLE}']]; "
    "from tensorboard.main import run_main; run_main()"
)


def command(logdir: str, port: int) -> List[str]:
    return ["python3", "-c", _MAIN, "--logdir", os.path.abspath(logdir), "--host", "0.0.0.0", "--port", str(port)]
