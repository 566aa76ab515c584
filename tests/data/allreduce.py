"""Sums one number from each rank, writes a file, and reports both."""

import os
import socket

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
total = hvd.allreduce(tf.fill([100_000], 10.0 ** hvd.rank()), op=hvd.Sum).numpy()
with open(f"rank{hvd.rank()}.out", "w") as stream:
    stream.write("done")
print(f"sum={total.min():.0f}..{total.max():.0f} local={hvd.local_rank()} on={socket.gethostname()} uid={os.getuid()}")
