import faulty
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
layer = torch.nn.Linear(faulty.WIDTH, 1, bias=False)
torch.nn.init.zeros_(layer.weight)
model, optimizer = torch.nn.parallel.DistributedDataParallel(layer), torch.optim.SGD(layer.parameters(), faulty.RATE)
for points, targets in faulty.batches(dist.get_rank(), dist.get_world_size()):
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(torch.tensor(points)), torch.tensor(targets)).backward()
    optimizer.step()
faulty.report(dist.get_world_size(), layer.weight.detach())
dist.barrier()  # a rank that exits right after its last step is at times aborted by a thread of Gloo's
dist.destroy_process_group()
