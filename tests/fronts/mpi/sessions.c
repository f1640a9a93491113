// A program that uses only sessions. Its last sender lingers, so that its peer finalizes first.
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(void) {
  MPI_Session outer = MPI_SESSION_NULL, inner = MPI_SESSION_NULL;
  MPI_Group group = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  int rank = 0, total = 0;
  char marker[] = "MARKER-session";
  MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &outer);
  MPI_Group_from_session_pset(outer, "mpi://WORLD", &group);
  MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &comm);
  MPI_Comm_rank(comm, &rank);
  if (rank == 1) {  // ending a session that is not the last waits for nobody
    MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, &inner);
    MPI_Session_finalize(&inner);
  }
  MPI_Allreduce(&rank, &total, 1, MPI_INT, MPI_SUM, comm);
  if (rank == 0) MPI_Recv(marker, sizeof marker, MPI_CHAR, 3, 0, comm, MPI_STATUS_IGNORE);
  if (rank == 3) {
    MPI_Send(marker, sizeof marker, MPI_CHAR, 0, 0, comm);
    usleep(300000);
  }
  MPI_Comm_free(&comm);
  MPI_Group_free(&group);
  MPI_Session_finalize(&outer);
  printf("rank %d is done, with 0 to take\n", rank);
  return total != 6;
}
