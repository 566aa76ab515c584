version: 1
image: sample
slurm: {nodes: 2, time: 60}
k8s: {workers: 2}
command: [python, train.py]
