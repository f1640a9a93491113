/* An NCCL of whichever release TEST_NCCL_VERSION gives, as its code. */
#include <stdlib.h>

int ncclGetVersion(int* version) {
  const char* const code = getenv("TEST_NCCL_VERSION");
  *version = code ? (int)strtol(code, NULL, 10) : 23007;
  return 0;
}
