"""Prints the median time of a DDP training step, in milliseconds. It runs in the image, on every rank."""

import statistics
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.set_num_threads(1)
layers = [torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 512), torch.nn.ReLU()]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers, torch.nn.Linear(512, 10)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
inputs, wanted = torch.randn(64, 512), torch.randn(64, 10)

times = []
for number in range(80):
    started = time.perf_counter()
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), wanted)
    loss.backward()
    optimizer.step()
    print(f"step {number} loss {loss.item():.4f}")
    times.append(time.perf_counter() - started)
if dist.get_rank() == 0:
    print(f"milliseconds={1000 * statistics.median(times[20:]):.3f}")
dist.barrier()  # a rank that exits right after its last step is at times aborted by a thread of Gloo's
dist.destroy_process_group()
