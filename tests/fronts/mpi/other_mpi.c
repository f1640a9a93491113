// Stands in for an MPI library that describes itself as the variable DESCRIPTION does, and prints what it would use.
#include <stdio.h>
#include <stdlib.h>

int PMPI_Get_library_version(char* text, int* length) {
  *length = snprintf(text, 256, "%s", getenv("DESCRIPTION"));
  return 0;
}

int PMPI_Init(void* argc, void* argv) {
  (void)argc, (void)argv;
  printf("started with UCX_TLS=%s FI_PROVIDER=%s\n", getenv("UCX_TLS"), getenv("FI_PROVIDER"));
  return 0;
}

int MPI_Init(void* argc, void* argv) __attribute__((alias("PMPI_Init")));
