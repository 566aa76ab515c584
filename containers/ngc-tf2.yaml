version: 1
description: NVIDIA's TensorFlow 2 image, with sshd added
parameters:
  tag: 25.02-tf2-py3 # the last release
base: nvcr.io/nvidia/tensorflow:${tag}
steps:
  - apt: [openssh-client, openssh-server]
