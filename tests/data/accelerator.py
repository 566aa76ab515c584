"""As `sitecustomize`, makes the CPU pass for two accelerators: the DDP programs of pytorch/examples insist on those."""

import atexit
import time

import torch

# On the CPU they get Gloo, whose threads abort a Python that exits right after its last step.
atexit.register(time.sleep, 1)

torch.accelerator.is_available = lambda: True
torch.accelerator.device_count = lambda: 2
torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cpu")
torch.accelerator.set_device_index = lambda _: None


def staying_on_the_cpu(to):
    return lambda self, *where, **how: self if where and type(where[0]) is int else to(self, *where, **how)


torch.Tensor.to, torch.nn.Module.to = staying_on_the_cpu(torch.Tensor.to), staying_on_the_cpu(torch.nn.Module.to)
wrap = torch.nn.parallel.DistributedDataParallel.__init__
torch.nn.parallel.DistributedDataParallel.__init__ = lambda self, module, device_ids=None: wrap(self, module)
