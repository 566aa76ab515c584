"""One rank of a benchmark. Graphs and sessions are what TensorFlow 1.15 and 2 have in common; they need no Keras."""

import os
import sys
from typing import Any, Dict, List


def quieten() -> None:
    """Hide TensorFlow's informational messages. Call it before TensorFlow is imported."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


class Rank:
    def __init__(self, xla: bool = False) -> None:
        quieten()
        if xla:
            os.environ["TF_XLA_FLAGS"] = "--tf_xla_cpu_global_jit " + os.environ.get("TF_XLA_FLAGS", "")
        import horovod
        import horovod.tensorflow as hvd
        import tensorflow

        tf = self.tf = tensorflow.compat.v1
        tf.logging.set_verbosity(tf.logging.ERROR)
        tf.disable_eager_execution()
        tf.enable_resource_variables()
        hvd.init()
        self.hvd, self.number, self.size = hvd, hvd.rank(), hvd.size()
        launched = int(os.environ.get("OMPI_COMM_WORLD_SIZE") or self.size)
        if launched != self.size:
            sys.exit(f"Horovod sees {self.size} of {launched} ranks: it was not built against the image's Open MPI")
        gpus = tf.config.experimental.list_physical_devices("GPU")
        self.on_gpu = bool(gpus)
        settings = tf.ConfigProto(allow_soft_placement=True)
        if gpus:
            settings.gpu_options.allow_growth = True
            settings.gpu_options.visible_device_list = str(hvd.local_rank() % len(gpus))
        if xla:
            settings.graph_options.optimizer_options.global_jit_level = tf.OptimizerOptions.ON_1
        self.session = tf.Session(config=settings)
        self.about: Dict[str, Any] = {
            "ranks": self.size,
            "device": "GPU" if gpus else "CPU",
            "tensorflow": tensorflow.__version__,
            "horovod": horovod.__version__,
        }
        with tf.device("/cpu:0"):
            self._own = tf.placeholder(tf.int64, [1])
            self._everyones = hvd.allgather(self._own)
        if any(self.gather(self.on_gpu)) and not self.on_gpu:  # it would choose another model, and other sizes
            sys.exit("TensorFlow sees no GPU here, as it does on other ranks: -x TF_CPP_MIN_LOG_LEVEL=0 shows why")

    def gather(self, value: int = 0) -> List[int]:
        """Every rank's value. It also lines the ranks up, and does not depend on the allreduce that is under test."""
        return [int(each) for each in self.session.run(self._everyones, {self._own: [value]})]

    def say(self, text: str) -> None:
        if self.number == 0:
            print(text, file=sys.stderr, flush=True)
