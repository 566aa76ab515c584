"""The benchmarks in TensorFlow and Horovod. Graphs and sessions are what TensorFlow 1.15 and 2 have in common."""

import math
import os
import sys
from typing import Any, Callable, Dict, List, Sequence, Tuple

from ..models import Model
from . import LOSS_SCALE, MOMENTUM, RATE, WIDTHS, first_weights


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
        self.hvd, self.number, self.size, self.local_number = hvd, hvd.rank(), hvd.size(), hvd.local_rank()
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

    def finish(self) -> None:
        self.gather()


class Buffers:
    """Values of any length to send and receive, for `bench allreduce`."""

    def __init__(self, rank: Rank) -> None:
        tf, self._rank = rank.tf, rank
        self._count, self._turn = (tf.placeholder(tf.int64, []) for _ in range(2))  # int32 would stay on the host
        sent, received = (tf.Variable([0.0], shape=[None]) for _ in range(2))
        pattern = tf.cast((tf.range(self._count, dtype=tf.int64) + self._turn) % 7 + 1, tf.float32)
        self._fill = sent.assign(pattern * (rank.number % 8 + 1), read_value=False)
        self._reduce = received.assign(rank.hvd.allreduce(sent.value(), op=rank.hvd.Sum), read_value=False)
        expected = pattern * sum(number % 8 + 1 for number in range(rank.size))
        self._wrong = tf.count_nonzero(tf.not_equal(received, expected))
        self.can_send = hasattr(rank.hvd, "alltoall")  # since Horovod 0.20
        if self.can_send:
            self._shares = tf.placeholder(tf.int32, [rank.size])
            # The result must be used, or TensorFlow would leave the alltoall out.
            arrived = tf.nest.flatten(rank.hvd.alltoall(sent.value(), splits=self._shares))[0]
            self._send = received.assign(arrived, read_value=False)
        rank.session.run(tf.global_variables_initializer())

    def fill(self, count: int, turn: int) -> None:
        """With small whole numbers, whose sum is exact in any order. Each turn has others, so a stale one is wrong."""
        self._given = {self._count: count, self._turn: turn}
        self._rank.session.run(self._fill, self._given)

    def reduce(self) -> None:
        self._rank.session.run(self._reduce)

    def is_wrong(self) -> bool:
        return bool(self._rank.session.run(self._wrong, self._given))

    def link(self, source: int, target: int, count: int) -> Callable[[], Any]:
        """A function that all ranks call, in which one sends so many values to one other, as training would."""
        rank = self._rank
        shares = [count if rank.number == source and number == target else 0 for number in range(rank.size)]
        self.fill(sum(shares), 0)
        return lambda: rank.session.run(self._send, {self._shares: shares})


class _Layers:
    """Images are NHWC. Weights are float32, and are cast to the type of the values that they meet."""

    def __init__(self, tf: Any) -> None:
        self.tf = tf
        self.weights: List[Any] = []

    def _weight(self, start: Any) -> Any:
        self.weights.append(self.tf.Variable(start))
        return self.weights[-1]

    def _kernel(self, shape: List[int], inputs: int, like: Any) -> Any:
        return self.tf.cast(self._weight(self.tf.random.normal(shape, stddev=math.sqrt(2 / inputs))), like.dtype)

    def convolve(self, x: Any, channels: int, size: int, stride: int = 1, gain: float = 1) -> Any:
        """A convolution followed by batch normalization."""
        tf, before = self.tf, int(x.shape[-1])
        kernel = self._kernel([size, size, before, channels], size * size * before, x)
        x = tf.nn.conv2d(x, kernel, [1, stride, stride, 1], "SAME")
        scale, offset = self._weight(tf.fill([channels], float(gain))), self._weight(tf.zeros([channels]))
        return tf.nn.fused_batch_norm(x, scale, offset, is_training=True)[0]

    def relu(self, x: Any) -> Any:
        return self.tf.nn.relu(x)

    def pool(self, x: Any) -> Any:
        return self.tf.nn.max_pool(x, [1, 3, 3, 1], [1, 2, 2, 1], "SAME")

    def classify(self, x: Any, classes: int) -> Any:
        tf, before = self.tf, int(x.shape[-1])
        scores = tf.matmul(tf.reduce_mean(x, [1, 2]), self._kernel([before, classes], before, x))
        return tf.cast(scores, tf.float32) + self._weight(tf.zeros([classes]))


class Trainer:
    """An image model and one random batch, for `bench synthetic`."""

    def __init__(self, rank: Rank, model: Model, batch_size: int, fp16: bool) -> None:
        tf, hvd, self._session = rank.tf, rank.hvd, rank.session
        # In variables, so that they stay on the device, and no part of the model can be folded into a constant.
        drawn = tf.random.normal([batch_size, model.side, model.side, 3])
        images = tf.Variable(tf.cast(drawn, tf.float16 if fp16 else tf.float32))
        labels = tf.Variable(tf.random.uniform([batch_size], 0, model.classes, tf.int64))
        layers = _Layers(tf)
        scores = layers.classify(model.features(layers, tf.identity(images)), model.classes)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=scores))
        scale = LOSS_SCALE if fp16 else 1
        own = tf.gradients(loss * scale, layers.weights)
        compression = hvd.Compression.fp16 if fp16 else hvd.Compression.none
        averaged = [hvd.allreduce(each, compression=compression) for each in own] if rank.size > 1 else own
        optimizer = tf.train.MomentumOptimizer(0.001 / scale, 0.9)
        self._alone, self._together = (optimizer.apply_gradients(zip(each, layers.weights)) for each in (own, averaged))
        broadcast = hvd.broadcast_variables(layers.weights, 0)
        rank.session.run(tf.global_variables_initializer())
        rank.session.run(broadcast)
        self.weights = sum(each.shape.num_elements() for each in layers.weights)

    def together(self) -> None:
        """A step with the gradients of all ranks."""
        self._session.run(self._together)

    def alone(self) -> None:
        self._session.run(self._alone)


class _Network:
    """It uses tanh: a rounding error can flip a ReLU, and look like a fault."""

    def __init__(self, tf: Any, seed: int) -> None:
        points, labels = self._inputs = tf.placeholder(tf.float32, [None, WIDTHS[0]]), tf.placeholder(tf.int64, [None])
        self.weights, x = [tf.Variable(each) for each in first_weights(seed)], points
        for at in range(0, len(self.weights), 2):
            x = tf.matmul(tf.tanh(x) if at else x, self.weights[at]) + self.weights[at + 1]
        self.loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=x))

    def fed(self, batch: Sequence[Any]) -> Dict[Any, Any]:
        return dict(zip(self._inputs, batch))


class Twins:
    """For `bench convergence`: a network that all ranks train together, and one that this rank trains alone."""

    def __init__(self, rank: Rank) -> None:
        tf, hvd, self._session = rank.tf, rank.hvd, rank.session
        # Each rank starts from weights of its own, so that the broadcast is put to the test as well.
        shared, lone = self._shared, self._lone = _Network(tf, rank.number), _Network(tf, 0)
        optimizer = hvd.DistributedOptimizer(tf.train.MomentumOptimizer(RATE, MOMENTUM))
        averaged = optimizer.compute_gradients(shared.loss, shared.weights)
        self._step = [optimizer.apply_gradients(averaged), [each for each, _ in averaged]]
        self._own = tf.gradients(shared.loss, shared.weights)
        self._lone_step = tf.train.MomentumOptimizer(RATE, MOMENTUM).minimize(lone.loss, var_list=lone.weights)
        broadcast = hvd.broadcast_variables(shared.weights, 0)
        self._session.run(tf.global_variables_initializer())
        self._session.run(broadcast)

    def weights(self) -> Tuple[List[Any], List[Any]]:
        """The shared network's, and the lone one's."""
        return self._session.run(self._shared.weights), self._session.run(self._lone.weights)

    def losses(self, batch: Sequence[Any]) -> List[float]:
        return [float(self._session.run(each.loss, each.fed(batch))) for each in (self._shared, self._lone)]

    def step(self, share: Sequence[Any], batch: Sequence[Any]) -> Tuple[List[Any], List[Any]]:
        """Train the one on this rank's share and the other on the whole. Returns the gradients sent and received."""
        sent = self._session.run(self._own, self._shared.fed(share))
        received = self._session.run(self._step, self._shared.fed(share))[1]
        self._session.run(self._lone_step, self._lone.fed(batch))
        return sent, received
