version: 1
description: NVIDIA's TensorFlow 1 image, with sshd added
parameters:
  tag: 23.03-tf1-py3 # the last release
base: nvcr.io/nvidia/tensorflow:${tag}
steps:
  - apt: [openssh-client, openssh-server]
