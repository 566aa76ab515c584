version: 1
image: sample
hosts: ["gpu[01-02]:8"]
mount: [/scratch:/data:ro]
env: {NCCL_DEBUG: INFO}
mca: {pml: ucx}
fusion_threshold_mb: 64
sync: true
collect: [checkpoints]
command: python train.py 'a b'
