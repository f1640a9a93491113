// Preloaded, it sends the library's connections to the test's relay, as a router on the way would. Rewriting their
// addresses would not do, since a group authenticates its member table.
#include <errno.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

__attribute__((visibility("default"))) int detourPort;

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's names are reserved
__attribute__((visibility("default"))) int connect(int descriptor, __CONST_SOCKADDR_ARG address, socklen_t size) {
  const struct sockaddr_in* wanted = address.__sockaddr_in__;
  struct sockaddr_in own = {0};
  socklen_t ownSize = sizeof own;
  // The relay binds its own sockets first.
  if (wanted->sin_family == AF_UNIX || (getsockname(descriptor, &own, &ownSize) == 0 && own.sin_port != 0)) {
    return (int)syscall(SYS_connect, descriptor, wanted, size);
  }
  // So a forged handle leads nowhere.
  if (wanted->sin_family != AF_INET || wanted->sin_addr.s_addr != htonl(INADDR_LOOPBACK)) {
    errno = ECONNREFUSED;
    return -1;
  }
  // The relay finds the wanted port in the source address, 127.1.HIGH.LOW.
  const struct sockaddr_in source = {AF_INET, 0, {htonl(0x7F010000U | ntohs(wanted->sin_port))}, {0}};
  const struct sockaddr_in relay = {AF_INET, htons(detourPort), wanted->sin_addr, {0}};
  if (bind(descriptor, &source, sizeof source) != 0) return -1;
  return (int)syscall(SYS_connect, descriptor, &relay, sizeof relay);
}
