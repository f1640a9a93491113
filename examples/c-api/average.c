/* Passes a number round a ring of ranks, and averages a vector over them. Any launcher will do:
 *
 *   cc average.c -lhushring -o average
 *   hushring keygen job.key
 *   HUSHRING_KEY_FILE=job.key mpirun -n 4 ./average
 */
#include <hushring/hushring.h>
#include <stdio.h>
#include <stdlib.h>

static void check(hushring_status status) {
  if (status == HUSHRING_SUCCESS) return;
  fprintf(stderr, "average: %s\n", hushring_last_error());
  exit(EXIT_FAILURE);
}

int main(void) {
  hushring_comm* comm = NULL;
  check(hushring_comm_create(NULL, &comm));
  const int rank = hushring_comm_rank(comm), size = hushring_comm_size(comm), lane = 0;

  int heard = -1;
  hushring_request* sending = NULL;
  check(hushring_isend(comm, &rank, sizeof rank, (rank + 1) % size, lane, NULL, &sending));
  check(hushring_recv(comm, &heard, sizeof heard, (rank + size - 1) % size, lane, NULL, NULL));
  check(hushring_wait(&sending, NULL));

  double values[2] = {rank, 10.0 * rank};
  check(hushring_allreduce(comm, values, values, 2, HUSHRING_FLOAT64, HUSHRING_AVG, NULL));

  printf("rank %d of %d heard from %d, and the average is %g %g\n", rank, size, heard, values[0], values[1]);
  check(hushring_comm_destroy(comm));
  return 0;
}
