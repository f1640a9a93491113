// A library that listens and connects for its user. Its calls are jumps, so their return address is the user's.
#include <sys/socket.h>

int call_listen(int socket, int backlog) { return listen(socket, backlog); }

int call_connect(int socket, const struct sockaddr* address, socklen_t size) { return connect(socket, address, size); }

// These return here, as NCCL's own calls do.
int check_listen(int socket, int backlog) { return listen(socket, backlog) == 0 ? 0 : -1; }

int check_connect(int socket, const struct sockaddr* address, socklen_t size) {
  return connect(socket, address, size) == 0 ? 0 : -1;
}

// Stands for a library that opens its sockets through another.
int call_through(int (*function)(int, int), int socket, int backlog) { return function(socket, backlog) == 0 ? 0 : -1; }

#ifdef WITH_NCCL
const char kBanner[] = "NCCL version 2.30.7+cuda13.0";
#endif
