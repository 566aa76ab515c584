# TensorFlow 2.15 and Horovod 0.28.1 for CPUs, with Open MPI, Gloo and sshd
# Rendered from cpu.yaml by `hvdctr build --print-dockerfile`. Edit the recipe, not this file.
FROM debian:bookworm

ENV PIP_BREAK_SYSTEM_PACKAGES="1"

RUN ["/bin/sh", "-ec", "cat >/usr/local/share/horovod.cmake <<'END'\nfunction(build_sooner)\n  if(TARGET tensorflow)\n    set(gloo ${CMAKE_SOURCE_DIR}/third_party/compatible17_gloo/gloo)\n    set(ops ${CMAKE_SOURCE_DIR}/horovod/tensorflow)\n    set_target_properties(gloo PROPERTIES EXCLUDE_FROM_ALL ON)\n    set_source_files_properties(${ops}/xla_mpi_ops.cc TARGET_DIRECTORY tensorflow PROPERTIES HEADER_FILE_ONLY ON)\n    target_compile_options(compatible17_gloo PRIVATE -O1 -g0 -w)\n    target_compile_options(tensorflow PRIVATE -O1 -g0 -w)\n    set_target_properties(compatible17_gloo tensorflow PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)\n    set_source_files_properties(${gloo}/allreduce.cc ${ops}/mpi_ops.cc\n      TARGET_DIRECTORY compatible17_gloo tensorflow PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)\n  endif()\nendfunction()\ncmake_language(DEFER CALL build_sooner)\nEND"]

RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends ca-certificates cmake g++ libopenmpi-dev make openmpi-bin openssh-client openssh-server python-is-python3 python3-dev python3-pip \
 && apt-get clean \
 && rm -rf /var/lib/apt/lists/* \
 && rm -f /etc/ssh/ssh_host_*

RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore python3 -m pip install --no-cache-dir tensorflow-cpu==2.15.1 wheel

RUN PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_MPI=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1 CMAKE_TOOLCHAIN_FILE=/usr/local/share/horovod.cmake python3 -m pip install --no-cache-dir --no-build-isolation horovod==0.28.1
