#!/bin/sh
# Horovod was linked with Open MPI 4's C++ bindings, which 5 has dropped. It never calls them, so their names will do.
set -eu
nm -D --undefined-only /usr/local/lib/python3*/dist-packages/horovod/tensorflow/mpi_lib*.so |
    awk '/_ZNK?3MPI|ompi_.*cxx/ { print "char " $2 ";" }' |
    gcc -shared -fPIC -x c -o "$1/libmpi_cxx.so.40" -
