"""What allreduce.py does, with Open MPI alone. It calls the library through ctypes, so the image needs no compiler."""

import ctypes
import os
import socket
from ctypes import byref, c_float, c_int, c_void_p

THREAD_MULTIPLE, TYPE_SHARED, COUNT = 3, 0, 100_000
mpi = ctypes.CDLL("libmpi.so.40", ctypes.RTLD_GLOBAL)
WORLD, FLOAT, SUM, NO_INFO = (
    byref(c_int.in_dll(mpi, f"ompi_mpi_{name}")) for name in ("comm_world", "float", "op_sum", "info_null")
)


def rank_in(group):
    rank = c_int()
    mpi.MPI_Comm_rank(group, byref(rank))
    return rank.value


mpi.MPI_Init_thread(None, None, THREAD_MULTIPLE, byref(c_int()))  # any error ends the job: that is MPI's default
rank, on_this_host = rank_in(WORLD), c_void_p()
mpi.MPI_Comm_split_type(WORLD, TYPE_SHARED, 0, NO_INFO, byref(on_this_host))  # as Horovod finds its local rank
local = rank_in(on_this_host)
own, total = (c_float * COUNT)(*[10.0**rank] * COUNT), (c_float * COUNT)()
mpi.MPI_Allreduce(own, total, COUNT, FLOAT, SUM, WORLD)
with open(f"rank{rank}.out", "w") as stream:
    stream.write("done")
print(f"sum={min(total):.0f}..{max(total):.0f} local={local} on={socket.gethostname()} uid={os.getuid()}")
mpi.MPI_Finalize()
