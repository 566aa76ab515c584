"""The adapter for PyTorch, with DistributedDataParallel or with Horovod."""

import functools
import itertools
import math
import sys
import weakref
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Set, Tuple

from .patching import Patches, methods, wrap
from .samples import Samples, Update, evenly, places, stride, tell

_MOST_OUTSIDE = 4


class _Drawn(NamedTuple):
    """What a loader has given since the last step."""

    loader: int
    size: int  # of all those batches; 0 if the loader does not say
    values: List[List[float]]  # of the last


def _tensors(torch: Any, batch: Any) -> List[Any]:
    if isinstance(batch, (Mapping, list, tuple)):
        parts = batch.values() if isinstance(batch, Mapping) else batch
        return [each for part in parts for each in _tensors(torch, part)]
    return [batch] if isinstance(batch, torch.Tensor) and batch.layout == torch.strided and batch.dim() else []


def _some_of(tensor: Any) -> List[float]:
    """Nothing of a sparse gradient. The tensor is not copied, whatever its order in memory."""
    if tensor is None or tensor.is_sparse:
        return []
    indexes = tensor.new_empty(0).long().new_tensor(places(tensor.numel()))
    return list(tensor.detach().take(indexes).float().tolist())


def _parameters(optimizer: Any) -> List[Any]:
    every = (each for group in optimizer.param_groups for each in group["params"])
    return [each for each in every if each.requires_grad and each.is_floating_point()]


def _is_plain(torch: Any, parameter: Any) -> bool:
    """Not a lazy module's, which has no values yet; and not a shard."""
    return type(parameter) in (torch.nn.Parameter, torch.Tensor) and not getattr(parameter, "_fsdp_flattened", False)


class PyTorch:
    def __init__(self, samples: Samples) -> None:
        self._samples, self._steps, self._is_stepping = samples, 0, False
        self._patched: Set[type] = set()
        self._hooks: Dict[int, Any] = {}  # by parameter: the handle of the hook that sees its own gradient
        self._own: Dict[int, List[float]] = {}  # and the sum of those since its last step
        self._wrapped: Dict[int, str] = {}  # the names of the parameters of all DDP modules
        self._chosen: Dict[int, List[Tuple[int, Any]]] = {}  # by optimizer
        self._drawn: Optional[_Drawn] = None
        self._orders: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()
        self._watches_epochs = True

    def patches(self) -> Patches:
        return {
            r"torch\.optim\.optimizer": lambda module: wrap(module.Optimizer, "__init__", self._new_optimizer),
            r"torch\.nn\.parallel\.distributed": lambda module: wrap(
                module.DistributedDataParallel, "__init__", self._new_wrapper
            ),
            r"torch\.(cuda\.)?amp\.grad_scaler": methods(unscale_=self._unscale),
            r"torch\.utils\.data\.dataloader": methods(__next__=self._next_batch),
            r"torch\.utils\.data\.distributed": methods(__iter__=self._new_epoch),
        }

    def _new_optimizer(self, original: Any, optimizer: Any, *more: Any, **named: Any) -> None:
        original(optimizer, *more, **named)
        torch = sys.modules["torch"]
        with self._samples.guarded():
            # Horovod's class reduces the gradients, and then calls the step of the class that it wraps.
            classes = (each for each in type(optimizer).__mro__ if not each.__module__.startswith("horovod."))
            owner = next(each for each in classes if "step" in vars(each))
            if owner not in self._patched:
                self._patched.add(owner)
                wrap(owner, "step", self._step)
            for each in evenly(_parameters(optimizer)) if self._samples.active else ():
                if id(each) not in self._hooks and _is_plain(torch, each):
                    hook = torch.utils.hooks.unserializable_hook(functools.partial(self._add_gradient, id(each)))
                    self._hooks[id(each)] = each.register_hook(hook)

    def _may_read(self) -> bool:
        """Reading a value would spoil a CUDA graph that is being captured."""
        cuda = sys.modules["torch"].cuda
        if self._samples.active and cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)():
            self._samples.give_up("its step is captured in a CUDA graph")
        return self._samples.active

    def _add_gradient(self, key: int, gradient: Any) -> None:
        with self._samples.guarded():
            values = _some_of(gradient) if self._may_read() else []
            self._own[key] = [a + b for a, b in zip(values, self._own.get(key) or itertools.repeat(0.0))]

    def _new_wrapper(self, original: Any, wrapper: Any, *more: Any, **named: Any) -> None:
        original(wrapper, *more, **named)
        with self._samples.guarded():
            self._wrapped.update((id(each), name) for name, each in wrapper.module.named_parameters())
            if wrapper.process_group.size() != sys.modules["torch.distributed"].get_world_size():
                self._samples.give_up("its DistributedDataParallel spans only some of the ranks")

    def _unscale(self, original: Any, scaler: Any, optimizer: Any) -> Any:
        if self._samples.active:
            with self._samples.guarded():
                self._samples.take_scale(id(optimizer), scaler.get_scale())
        return original(scaler, optimizer)

    def _next_batch(self, original: Any, loader: Any) -> Any:
        batch = original(loader)
        if self._samples.active:
            with self._samples.guarded():
                tensors = _tensors(sys.modules["torch"], batch)
                flat = (each.detach().reshape(-1) for each in tensors if not each.is_complex())
                values = [each[:: stride(len(each))].float().tolist() for each in flat]
                size = getattr(getattr(loader, "_index_sampler", None), "batch_size", 0) or 0
                # Batches from another loader may be a validation's, and do not count.
                earlier = self._drawn.size if self._drawn and self._drawn.loader == id(loader) else 0
                self._drawn = _Drawn(id(loader), earlier + size, values)
        return batch

    def _step(self, original: Any, optimizer: Any, *more: Any, **named: Any) -> Any:
        self._steps += 1
        if self._is_stepping or not self._may_read():  # an optimizer calls its base class
            return original(optimizer, *more, **named)
        # A closure computes the gradients within the step. Without one they are read first: a step may change them.
        has_closure, chosen, weights, applied = any(map(callable, (*more, *named.values()))), None, [], []
        with self._samples.guarded():
            chosen = self._choose(optimizer)
            weights = [_some_of(each) for _, each in chosen]
            applied = [] if has_closure else [_some_of(each.grad) for _, each in chosen]
        self._is_stepping = True
        try:
            result = original(optimizer, *more, **named)
        finally:
            self._is_stepping = False
        with self._samples.guarded():
            if chosen:
                self._take(optimizer, chosen, weights, applied or [_some_of(each.grad) for _, each in chosen])
        if not self._samples.active:
            for handle in self._hooks.values():
                handle.remove()
            self._hooks, self._chosen, self._drawn = {}, {}, None
        return result

    def _choose(self, optimizer: Any) -> List[Tuple[int, Any]]:
        """The parameters to sample, with their positions. Any that no DDP module has are among them."""
        if id(optimizer) not in self._chosen:
            torch, every = sys.modules["torch"], list(enumerate(_parameters(optimizer)))
            is_sharded = "deepspeed.runtime.engine" in sys.modules and not self._wrapped
            if is_sharded or not all(_is_plain(torch, each) for _, each in every):
                self._samples.give_up("its parameters are sharded, as by FSDP, DTensor or DeepSpeed")
                return []
            if hasattr(optimizer, "_starting_models"):
                self._samples.give_up("Horovod's Adasum steps each parameter by itself")
                return []
            every = [(at, each) for at, each in every if each.numel()]
            usual = [(at, each) for at, each in every if id(each) in self._hooks] or evenly(every)
            outside = [(at, each) for at, each in every if self._is_outside(each)][:_MOST_OUTSIDE]
            self._chosen[id(optimizer)] = list(dict(usual + outside).items())
        return self._chosen[id(optimizer)]

    def _is_outside(self, parameter: Any) -> bool:
        return bool(self._wrapped) and id(parameter) not in self._wrapped

    def _take(self, optimizer: Any, chosen: List[Tuple[int, Any]], weights: List[Any], applied: List[Any]) -> None:
        samples, distributed = self._samples, sys.modules["torch"].distributed
        if distributed.is_available() and distributed.is_initialized():
            samples.take_init()
        if self._drawn:
            samples.take_batch(self._drawn.values)
            samples.take_batch_size(self._drawn.size)
            self._drawn = None
        about = []
        for at, each in chosen:
            known = self._wrapped.get(id(each)) or getattr(optimizer, "_parameter_names", {}).get(each)
            name = known or f"the optimizer's parameter {at} of shape {list(each.shape)}"
            about.append({"key": id(each), "label": f"{at} {name}", "name": name, "outside": self._is_outside(each)})
            if id(each) in self._own:
                samples.take_gradients([id(each)], [self._own.pop(id(each))])
        api = "horovod-pytorch" if "horovod.torch" in sys.modules and not self._wrapped else "ddp"
        rate: Optional[float] = optimizer.param_groups[0].get("lr")
        update = Update(api, type(optimizer).__name__, math.nan if rate is None else float(rate))
        samples.take_step(id(optimizer), update, about, weights, applied)

    def _new_epoch(self, original: Any, sampler: Any) -> Any:
        indexes = original(sampler)
        if not self._watches_epochs or not getattr(sampler, "shuffle", False):
            return indexes
        return itertools.chain(indexes, self._at_its_end(sampler, self._steps))

    def _at_its_end(self, sampler: Any, steps_before: int) -> Iterator[int]:
        """Only a whole pass in which the optimizer has stepped counts: not a peek, and not a validation."""
        if self._steps > steps_before and self._watches_epochs:
            with self._samples.guarded():
                order = sampler.epoch, getattr(sampler, "seed", 0)
                if sampler in self._orders:
                    self._watches_epochs = False
                    tell(event="epoch", repeats=self._orders[sampler] == order)
                else:
                    tell(event="epoch", repeats=None)
                self._orders[sampler] = order
        yield from ()
