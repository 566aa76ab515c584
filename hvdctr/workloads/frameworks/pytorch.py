"""The benchmarks in PyTorch, with NCCL on GPUs and Gloo on CPUs. See horovod.py for what each method does."""

import os
import sys
from typing import Any, Callable, Dict, List, Sequence, Tuple

from ..models import Model
from . import LOSS_SCALE, MOMENTUM, RATE, first_weights


class Rank:
    def __init__(self, xla: bool = False) -> None:
        if xla:
            sys.exit("--xla is for TensorFlow, and this image has PyTorch: leave it out")
        import torch
        import torch.distributed as dist

        self.torch, self.dist = torch, dist
        alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
        dist.init_process_group("gloo", **alone)  # for `gather`
        self.number, self.size = dist.get_rank(), dist.get_world_size()
        self.local_number = int(os.environ.get("LOCAL_RANK", "0"))
        self.on_gpu = torch.cuda.is_available()
        if any(self.gather(self.on_gpu)) and not self.on_gpu:
            sys.exit("PyTorch sees no GPU here, as it does on other ranks")
        self.device = torch.device(f"cuda:{self.local_number % torch.cuda.device_count()}" if self.on_gpu else "cpu")
        if self.on_gpu:
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.benchmark = True
        self.group = dist.new_group(backend="nccl") if self.on_gpu else None
        device = "GPU" if self.on_gpu else "CPU"
        self.about: Dict[str, Any] = {"ranks": self.size, "device": device, "pytorch": str(torch.__version__)}

    def gather(self, value: int = 0) -> List[int]:
        found = [self.torch.tensor([0]) for _ in range(self.size)]
        self.dist.all_gather(found, self.torch.tensor([int(value)]))
        return [int(each) for each in found]

    def wait(self) -> None:
        """Until the device has done what it was told."""
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def finish(self) -> None:
        self.gather()
        self.dist.destroy_process_group()

    def parallel(self, forward: Callable[..., Any], weights: Sequence[Any]) -> Any:
        """A function of these weights, under DistributedDataParallel. That gives all ranks the weights of rank 0."""
        module = self.torch.nn.Module()
        module.weights, module.forward = self.torch.nn.ParameterList(weights), forward
        return self.torch.nn.parallel.DistributedDataParallel(module, process_group=self.group)


class Buffers:
    can_send = True

    def __init__(self, rank: Rank) -> None:
        self._rank = rank

    def fill(self, count: int, turn: int) -> None:
        rank = self._rank
        self._pattern = ((rank.torch.arange(count, device=rank.device) + turn) % 7 + 1).float()
        self._values = self._pattern * (rank.number % 8 + 1)
        rank.wait()

    def reduce(self) -> None:
        self._rank.dist.all_reduce(self._values, group=self._rank.group)
        self._rank.wait()

    def is_wrong(self) -> bool:
        expected = self._pattern * sum(number % 8 + 1 for number in range(self._rank.size))
        return not self._rank.torch.equal(self._values, expected)

    def link(self, source: int, target: int, count: int) -> Callable[[], None]:
        rank = self._rank
        self.fill(count if rank.number in (source, target) else 0, 0)

        def send() -> None:
            if rank.number == source:
                rank.dist.send(self._values, target, group=rank.group)
            elif rank.number == target:
                rank.dist.recv(self._values, source, group=rank.group)
            rank.wait()

        return send


class _Layers:
    """Images are NCHW. The first pass makes the weights, and each later one takes them in the same order."""

    def __init__(self, rank: Rank) -> None:
        self._torch, self._device, self._functions = rank.torch, rank.device, rank.torch.nn.functional
        self.weights: List[Any] = []
        self.used = 0

    def _weight(self, make: Callable[[], Any]) -> Any:
        if self.used == len(self.weights):
            self.weights.append(self._torch.nn.Parameter(make().to(self._device)))
        self.used += 1
        return self.weights[self.used - 1]

    def _kernel(self, shape: List[int], inputs: int, like: Any) -> Any:
        return self._weight(lambda: self._torch.randn(shape) * (2 / inputs) ** 0.5).to(like.dtype)

    def convolve(self, x: Any, channels: int, size: int, stride: int = 1, gain: float = 1) -> Any:
        kernel = self._kernel([channels, x.shape[1], size, size], size * size * x.shape[1], x)
        x = self._functions.conv2d(x, kernel, stride=stride, padding=size // 2)
        scale = self._weight(lambda: self._torch.ones(channels) * gain)
        offset = self._weight(lambda: self._torch.zeros(channels))
        return self._functions.batch_norm(x, None, None, scale, offset, training=True)

    def relu(self, x: Any) -> Any:
        return x.relu()

    def pool(self, x: Any) -> Any:
        return self._functions.max_pool2d(x, 3, 2, 1)

    def classify(self, x: Any, classes: int) -> Any:
        scores = x.mean([2, 3]) @ self._kernel([x.shape[1], classes], x.shape[1], x)
        return scores.float() + self._weight(lambda: self._torch.zeros(classes))


class Trainer:
    def __init__(self, rank: Rank, model: Model, batch_size: int, fp16: bool) -> None:
        torch, layers = rank.torch, _Layers(rank)
        self._rank, self._scale = rank, LOSS_SCALE if fp16 else 1
        shape, kind = [batch_size, 3, model.side, model.side], torch.float16 if fp16 else torch.float32
        self._images = torch.randn(shape).to(rank.device, kind)
        self._labels = torch.randint(model.classes, [batch_size]).to(rank.device)

        def forward(images: Any) -> Any:
            layers.used = 0
            return layers.classify(model.features(layers, images), model.classes)

        forward(self._images)
        self.weights = sum(each.numel() for each in layers.weights)
        self._model = rank.parallel(forward, layers.weights)
        if fp16:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            self._model.register_comm_hook(rank.group, fp16_compress_hook)
        self._optimizer = torch.optim.SGD(layers.weights, 0.001 / self._scale, 0.9)

    def together(self) -> None:
        self._optimizer.zero_grad()
        loss = self._rank.torch.nn.functional.cross_entropy(self._model(self._images), self._labels)
        (loss * self._scale).backward()
        self._optimizer.step()
        self._rank.wait()

    def alone(self) -> None:
        with self._model.no_sync():
            self.together()


class Twins:
    def __init__(self, rank: Rank) -> None:
        self._rank, torch = rank, rank.torch
        self._shared, self._lone = (
            [torch.nn.Parameter(self._tensor(each)) for each in first_weights(seed)] for seed in (rank.number, 0)
        )
        self._parallel = rank.parallel(lambda *batch: self._loss(self._shared, *batch), self._shared)
        self._optimizer = torch.optim.SGD([*self._shared, *self._lone], RATE, MOMENTUM)

    def _tensor(self, array: Any) -> Any:
        return self._rank.torch.as_tensor(array, device=self._rank.device)

    def _loss(self, weights: List[Any], points: Any, labels: Any) -> Any:
        x = self._tensor(points)
        for at in range(0, len(weights), 2):
            x = (x.tanh() if at else x) @ weights[at] + weights[at + 1]
        return self._rank.torch.nn.functional.cross_entropy(x, self._tensor(labels))

    def weights(self) -> Tuple[List[Any], List[Any]]:
        return _arrays(self._shared), _arrays(self._lone)

    def losses(self, batch: Sequence[Any]) -> List[float]:
        return [self._loss(weights, *batch).item() for weights in (self._shared, self._lone)]

    def step(self, share: Sequence[Any], batch: Sequence[Any]) -> Tuple[List[Any], List[Any]]:
        self._optimizer.zero_grad()
        sent = self._rank.torch.autograd.grad(self._loss(self._shared, *share), self._shared)
        self._parallel(*share).backward()
        self._loss(self._lone, *batch).backward()
        received = _arrays([each.grad for each in self._shared])
        self._optimizer.step()
        return _arrays(sent), received


def _arrays(tensors: Sequence[Any]) -> List[Any]:
    return [each.detach().cpu().numpy().copy() for each in tensors]
