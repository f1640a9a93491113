// A library that listens and connects for its user. Its calls are jumps, so their return address is the user's.
#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

int call_listen(int socket, int backlog) { return listen(socket, backlog); }

int call_connect(int socket, const struct sockaddr* address, socklen_t size) { return connect(socket, address, size); }

// These return here, as NCCL's own calls do.
int check_listen(int socket, int backlog) { return listen(socket, backlog) == 0 ? 0 : -1; }

int check_connect(int socket, const struct sockaddr* address, socklen_t size) {
  return connect(socket, address, size) == 0 ? 0 : -1;
}

// Stands for a library that opens its sockets through another.
int call_through(int (*function)(int, int), int socket, int backlog) { return function(socket, backlog) == 0 ? 0 : -1; }

int talkedInConstructor;

__attribute__((constructor)) static void talk(void) {
  if (!getenv("GUARD_TEST_CONSTRUCTOR")) return;
  struct sockaddr_in own = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* const address = (struct sockaddr*)&own;
  socklen_t size = sizeof own;
  const int listener = socket(AF_INET, SOCK_STREAM, 0), caller = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, address, size) || listen(listener, 1) || getsockname(listener, address, &size)) return;
  char byte = 0;
  talkedInConstructor = connect(caller, address, size) == 0 && write(caller, "x", 1) == 1 &&
                        read(accept(listener, NULL, NULL), &byte, 1) == 1;
}

#ifdef WITH_NCCL
const char kBanner[] = "NCCL version 2.30.7+cuda13.0";
#endif
