"""The programs that start a job's ranks. Each makes command lines, and touches no machine."""

from hvdctr.launch.launchers import direct, horovodrun, mpirun
from hvdctr.launch.launchers.base import Launcher
from hvdctr.remote.launchers import frameworks

LAUNCHERS: dict[str, Launcher] = {
    "mpirun": mpirun.Mpirun(),
    "horovodrun": horovodrun.Horovodrun(),
    **dict.fromkeys(frameworks.SETUPS, direct.Framework()),
    "torchrun": direct.Torchrun(),
}
