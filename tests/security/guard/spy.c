// A preloaded library that asks about each socket that it sees written to, as profilers and proxies do.
#define _GNU_SOURCE  // NOLINT(bugprone-reserved-identifier): for RTLD_NEXT
#include <dlfcn.h>
#include <sys/socket.h>

ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  int type = 0;
  socklen_t size = sizeof type;
  getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &size);
  return ((ssize_t (*)(int, const void*, size_t, int))dlsym(RTLD_NEXT, "send"))(socket, bytes, count, flags);
}
