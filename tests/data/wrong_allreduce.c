/* Preloaded, this spoils one value of every MPI_Allreduce of floats that rank 1 receives. */
#include <mpi.h>

int MPI_Allreduce(const void *sent, void *received, int count, MPI_Datatype type, MPI_Op op, MPI_Comm group) {
    int rank, status = PMPI_Allreduce(sent, received, count, type, op, group);
    PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1 && type == MPI_FLOAT && count)
        ((float *)received)[count / 2] += 0.01f;
    return status;
}
