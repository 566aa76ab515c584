"""An allreduce whose answer each rank can work out alone. For TensorFlow 1.15 and 2, on GPUs if there are any."""

import signal
import sys

SECONDS = 180  # a hang inside NCCL or MPI is one that Horovod does not report


def main() -> None:
    signal.alarm(SECONDS)
    import horovod.tensorflow as hvd
    import numpy as np
    import tensorflow as tf

    tf.compat.v1.disable_eager_execution()
    hvd.init()
    # Small whole numbers, so that their sum is exact in any order.
    pattern = (np.arange(1 << 20) % 7 + 1).astype("float32")
    factors = np.arange(hvd.size()) % 8 + 1
    own = tf.compat.v1.placeholder(tf.float32, pattern.shape)
    total = hvd.allreduce(own, op=hvd.Sum)
    settings = tf.compat.v1.ConfigProto()
    settings.gpu_options.allow_growth = True
    if tf.config.experimental.list_physical_devices("GPU"):
        settings.gpu_options.visible_device_list = str(hvd.local_rank())
    with tf.compat.v1.Session(config=settings) as session:
        result = session.run(total, {own: pattern * factors[hvd.rank()]})
    wrong = np.count_nonzero(result != pattern * factors.sum())
    if wrong:
        sys.exit("the allreduce gave {} wrong sums of {}".format(wrong, pattern.size))
    print("right of {}".format(hvd.size()))


if __name__ == "__main__":
    main()
