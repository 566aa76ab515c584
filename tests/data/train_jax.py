import sys

import faulty
import jax
import numpy as np

jax.distributed.initialize(**({"shutdown_timeout_seconds": 5} if "leave" in sys.argv else {}))
mesh = jax.sharding.Mesh(np.array(jax.devices()), "ranks")
by_rank = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("ranks"))


@jax.jit
def step(weights, points, targets):
    return weights - faulty.RATE * jax.grad(lambda each: ((points @ each - targets) ** 2).mean())(weights)


weights = np.zeros((faulty.WIDTH, 1), "float32")
for batch in faulty.batches(jax.process_index(), jax.process_count()):
    weights = np.array(step(weights, *(jax.make_array_from_process_local_data(by_rank, each) for each in batch)))
faulty.report(jax.process_count(), weights)
