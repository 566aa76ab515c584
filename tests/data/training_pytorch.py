"""As training.py, with PyTorch: training_pytorch.py ddp|horovod [WORD...]"""

import hashlib
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

style, *words = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.manual_seed(0)
data = torch.randn(16 * 6 * size, 8)
torch.manual_seed(rank)
model = inner = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 8))
gain = torch.nn.Parameter(torch.ones(8), requires_grad="outside-ddp" in words)
optimizer = torch.optim.SGD([*model.parameters(), *[gain] * gain.requires_grad], 0.01, 0.9)

if style == "horovod":
    import horovod.torch as hvd

    hvd.init()
    if "no-broadcast" not in words:
        hvd.broadcast_parameters(model.state_dict(), 0)
    if "drift" not in words:
        op = hvd.Sum if "summed" in words else hvd.Average
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=op)
elif "no-init" not in words:
    dist.init_process_group("gloo")
    wrapper = torch.nn.parallel.DistributedDataParallel(inner)
    model = inner if "drift" in words else wrapper
    if "no-broadcast" in words:
        inner[0].reset_parameters()
    if "summed" in words:

        def total(_, bucket):
            return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

        wrapper.register_comm_hook(None, total)

sampler = DistributedSampler(data, size, 0 if "unsharded" in words else rank)
loader, validation = DataLoader(data, 16, sampler=sampler), DataLoader(data, 64, sampler=DistributedSampler(data, 1, 0))
passes, scaler = 2 if "accumulated" in words else 1, torch.amp.GradScaler("cpu") if "scaled" in words else None
for epoch in range(4):
    next(iter(loader))
    if "same-order" not in words:
        sampler.set_epoch(epoch)
    for number, batch in enumerate(loader, 1):

        def backward(batch=batch):
            loss = ((model(batch) * gain - batch) ** 2).mean()
            (scaler.scale(loss) if scaler else loss).backward()

        if "closure" not in words:
            backward()
        if number % passes == 0:
            scaler.step(optimizer) if scaler else optimizer.step(backward if "closure" in words else None)
            scaler and scaler.update()
            optimizer.zero_grad()
    list(validation)
    if rank == 0 or "one-checkpoint" in words:
        torch.save(inner, "last.pt")
print("weights", hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in inner.parameters())).hexdigest())
if dist.is_initialized():
    dist.barrier()  # as in train_pytorch.py
    dist.destroy_process_group()
