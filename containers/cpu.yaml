version: 1
description: TensorFlow 2.15 and Horovod 0.28.1 for CPUs, with Open MPI, Gloo and sshd
base: debian:bookworm
bootstrap: bookworm
steps:
  # Debian's pip would otherwise refuse to install anything in a job.
  - env: {PIP_BREAK_SYSTEM_PACKAGES: 1}
  # Horovod would compile Gloo twice, its XLA ops that serve only GPUs, and each file apart at -O3 with debugging
  # information. That takes several times as long.
  - run: |
      cat >/usr/local/share/horovod.cmake <<'END'
      function(build_sooner)
        if(TARGET tensorflow)
          set(gloo ${CMAKE_SOURCE_DIR}/third_party/compatible17_gloo/gloo)
          set(ops ${CMAKE_SOURCE_DIR}/horovod/tensorflow)
          set_target_properties(gloo PROPERTIES EXCLUDE_FROM_ALL ON)
          set_source_files_properties(${ops}/xla_mpi_ops.cc TARGET_DIRECTORY tensorflow PROPERTIES HEADER_FILE_ONLY ON)
          target_compile_options(compatible17_gloo PRIVATE -O1 -g0 -w)
          target_compile_options(tensorflow PRIVATE -O1 -g0 -w)
          set_target_properties(compatible17_gloo tensorflow PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 14)
          set_source_files_properties(${gloo}/allreduce.cc ${ops}/mpi_ops.cc
            TARGET_DIRECTORY compatible17_gloo tensorflow PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
        endif()
      endfunction()
      cmake_language(DEFER CALL build_sooner)
      END
  - apt:
      - ca-certificates
      - cmake
      - g++
      - libopenmpi-dev
      - make
      - openmpi-bin
      - openssh-client
      - openssh-server
      - python-is-python3
      - python3-dev
      - python3-pip
    takes: 25
  # 2.15 is the last TensorFlow before Keras 3, which Horovod does not support.
  - pip: [tensorflow-cpu==2.15.1, wheel]
    takes: 25
  - pip:
      packages: [horovod==0.28.1]
      options: [--no-build-isolation] # it compiles against the installed TensorFlow
      env:
        HOROVOD_WITH_TENSORFLOW: 1
        HOROVOD_WITH_MPI: 1
        HOROVOD_WITH_GLOO: 1
        HOROVOD_WITHOUT_PYTORCH: 1
        HOROVOD_WITHOUT_MXNET: 1
        CMAKE_TOOLCHAIN_FILE: /usr/local/share/horovod.cmake
    takes: 45
