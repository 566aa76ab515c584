"""The faults that the audit names, whatever the framework; and how to mend each under each API."""

from typing import Dict

from .wording import Finding, finding

_ALONE = "each rank trains a model of its own. "
_UNLESS = ", unless the loss is already divided by the global batch"
_HOROVOD = {
    "joining": "hvd.init()",
    "no-init": _ALONE + "Call hvd.init() first; then shard, average and broadcast",
    "no-broadcast": "add hvd.callbacks.BroadcastGlobalVariablesCallback(0), or hvd.broadcast_variables after step 1",
    "drift": "Give model.compile an hvd.DistributedOptimizer, which needs Keras 2; in a loop of your own, take the "
    "gradients from an hvd.DistributedGradientTape",
    "unsharded": "give each rank its own data, as with dataset.shard(hvd.size(), hvd.rank()), before any shuffle",
    "summed": "leave out op=hvd.Sum or average=False" + _UNLESS,
    "one-checkpoint": "save only if hvd.rank() == 0",
    "same-order": "call sampler.set_epoch(epoch) before each epoch",
    "outside-ddp": "make it a part of the module before you wrap that, or wrap its own module too",
}
FIXES: Dict[str, Dict[str, str]] = {
    "horovod": _HOROVOD,
    "graph": {
        **_HOROVOD,
        "no-broadcast": "add hvd.BroadcastGlobalVariablesHook(0), or run hvd.broadcast_global_variables(0) first",
        "drift": "Wrap the optimizer in hvd.DistributedOptimizer, or pass each gradient through hvd.allreduce",
    },
    "distribute": {
        **_HOROVOD,
        "joining": "MultiWorkerMirroredStrategy() with the other ranks",
        "no-init": _ALONE + "Make the model in that strategy's scope, and pass --launcher tensorflow",
        "no-broadcast": "make the model in the strategy's scope, and give it the same weights on every rank",
        "drift": "Let the optimizer aggregate them, and call it inside strategy.run",
        "unsharded": "leave the auto-shard policy on, or shard by input_context.input_pipeline_id",
        "summed": "divide the loss by the global batch, with tf.nn.compute_average_loss: the replicas' add up",
        "one-checkpoint": "every worker must save, but only the chief to this path: give the others temporary folders",
    },
    "horovod-pytorch": {
        **_HOROVOD,
        "no-broadcast": "call hvd.broadcast_parameters(model.state_dict(), root_rank=0) first",
        "drift": "Step with the optimizer that hvd.DistributedOptimizer returns",
        "unsharded": "give the DataLoader a DistributedSampler(dataset, hvd.size(), hvd.rank())",
    },
    "ddp": {
        **_HOROVOD,
        "joining": "torch.distributed.init_process_group()",
        "no-init": _ALONE + "Call that first, and wrap the model in DistributedDataParallel",
        "no-broadcast": "wrap the model in DistributedDataParallel, and do not initialise or load it again after that",
        "drift": "Wrap the model in DistributedDataParallel, call the wrapper and not its .module, and leave no_sync() "
        "before the last backward pass",
        "unsharded": "give the DataLoader a DistributedSampler; seed any data of your own making by rank",
        "summed": "divide them by the world size in your communication hook or all_reduce" + _UNLESS,
        "one-checkpoint": "save only if dist.get_rank() == 0; LOCAL_RANK is 0 on every host",
    },
}


def fault(api: str, name: str, fact: str) -> Finding:
    return finding("warning", name, fact, FIXES[api][name])
