"""A Horovod job in which the last rank causes the trouble that is named."""

import os
import signal
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf


def load_batch(step):
    raise ValueError(f"batch {step} is empty")


trouble = sys.argv[1]
family = "HOROVOD" if "HOROVOD_RANK" in os.environ else "OMPI_COMM_WORLD"
guilty = int(os.environ[f"{family}_RANK"]) == int(os.environ[f"{family}_SIZE"]) - 1
if guilty and trouble == "never-init":
    time.sleep(600)
if guilty and trouble == "leave-before-init":
    sys.exit()
hvd.init()
for step in range(6):
    if step == 3 and trouble == "pause":  # all ranks alike
        time.sleep(float(sys.argv[2]))
    if step == 3 and guilty:
        if trouble == "raise":
            load_batch(step)
        elif trouble == "hoard":
            hoard = [b"x" * (50 << 20) for _ in range(60)]
        elif trouble == "skip":
            hvd.broadcast(tf.constant(1.0), 0)  # the next step's
        elif trouble == "leave":
            break
        elif trouble == "stop":
            os.kill(os.getpid(), signal.SIGSTOP)
    hvd.allreduce(tf.constant(1.0), name=f"step{step}")
print("finished")
