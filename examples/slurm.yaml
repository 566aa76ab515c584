# From this folder, in a shared home: hvdctr submit slurm --job-file slurm.yaml
version: 1
image: ngc-tf2
gpus: 2 # on each node
slurm:
  nodes: 2
  time: 1:00:00
  requeue: true # a job that is run again resumes from its checkpoint
command: python train.py --epochs 5
