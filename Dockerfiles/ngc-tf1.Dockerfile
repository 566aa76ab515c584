# NVIDIA's TensorFlow 1 image, with sshd added
# Rendered from ngc-tf1.yaml by `hvdctr build --print-dockerfile`. Edit the recipe, not this file.
ARG tag=23.03-tf1-py3
FROM nvcr.io/nvidia/tensorflow:${tag}

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends openssh-client openssh-server \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && rm -f /etc/ssh/ssh_host_*
