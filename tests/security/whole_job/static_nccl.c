// static_nccl NODE: node 1 sends a marker to node 0. With the banner it stands in for a program that has NCCL linked
// in, since NCCL's static library is in no package that the tests install.
#include <arpa/inet.h>
#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef WITH_BANNER
__attribute__((used)) static const char kBanner[] = "NCCL version 2.30.7+cuda13.0";
#endif
static const char kMarker[] = "the program's marker";

static int receive(const struct sockaddr* address, socklen_t size) {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, address, size) != 0 || listen(listener, 1) != 0) return 1;
  char text[sizeof kMarker] = {0};
  return recv(accept(listener, NULL, NULL), text, sizeof text, MSG_WAITALL) != sizeof text ||
         strcmp(text, kMarker) != 0;
}

static int transmit(const struct sockaddr* address, socklen_t size) {
  for (int attempt = 0; attempt < 3000; ++attempt, usleep(20000)) {
    const int peer = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(peer, address, size) == 0) return write(peer, kMarker, sizeof kMarker) != sizeof kMarker;
    if (errno != ECONNREFUSED) break;
    close(peer);
  }
  return 1;
}

int main(int argc, char** argv) {
  const struct sockaddr_in first = {.sin_family = AF_INET, .sin_port = htons(29400), .sin_addr = {htonl(0x0a000001)}};
  return argc == 2 ? (*argv[1] == '0' ? receive : transmit)((const struct sockaddr*)&first, sizeof first) : 2;
}
