# From this folder: hvdctr launch --job-file hosts.yaml
version: 1
image: ngc-tf2
hosts: [a, b] # a rank for each of their GPUs
sync: true
collect: [checkpoints] # back to this folder, from which the next run resumes
command: python train.py --epochs 5
