# hvdctr submit k8s --job-file k8s.yaml
# Name your own image, repository and claim first.
version: 1
image: registry.example/team/ngc-tf2:1
sync-source: https://git.example/team/hvdctr.git
gpus: 2 # in each worker
tensorboard: true
k8s:
  workers: 2
  data: [checkpoints:/checkpoints]
  retry: 2 # a job that is run again resumes from its checkpoint
command: python code/hvdctr/examples/train.py --epochs 5 --checkpoints /checkpoints
