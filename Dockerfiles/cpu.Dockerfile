# TensorFlow 2.15 and Horovod 0.28.1 for CPUs, with Open MPI, Gloo and sshd
# Rendered from cpu.yaml by `hvdctr build --print-dockerfile`. Edit the recipe, not this file.
FROM debian:bookworm

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates cmake g++ libopenmpi-dev make openmpi-bin openssh-client openssh-server python-is-python3 python3-dev python3-pip \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && rm -f /etc/ssh/ssh_host_*

RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --no-cache-dir tensorflow-cpu==2.15.1 wheel

RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 python3 -m pip install --no-cache-dir --no-build-isolation horovod==0.28.1

ENV PIP_BREAK_SYSTEM_PACKAGES="1"
