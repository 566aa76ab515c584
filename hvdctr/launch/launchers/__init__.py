"""The programs that start a job's ranks. Each makes command lines, and touches no machine."""

from hvdctr.launch.launchers import horovodrun, mpirun
from hvdctr.launch.launchers.base import Launcher

LAUNCHERS: dict[str, Launcher] = {"mpirun": mpirun.Mpirun(), "horovodrun": horovodrun.Horovodrun()}
