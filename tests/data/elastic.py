"""Counts to a goal with an allreduce at each step, whatever hosts come and go. It ends once the size is as wanted."""

import socket
import sys
import time

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
wanted_sizes = [int(each) for each in sys.argv[1:]]


@hvd.elastic.run
def count(state):
    while state.stage < len(wanted_sizes):
        size = int(hvd.allreduce(tf.constant(1), op=hvd.Sum, name="size"))
        state.steps += 1
        if size == wanted_sizes[state.stage]:
            state.stage += 1
            print(f"size={size} steps={state.steps} on={socket.gethostname()}")
        time.sleep(0.1)
        state.commit()


count(hvd.elastic.ObjectState(bcast_object=hvd.broadcast_object, get_rank=hvd.rank, steps=0, stage=0))
print(f"finished on={socket.gethostname()}")
