// A wire tap that needs no root. Preloaded, it appends what this process writes to each TCP socket to a file in
// $TAP_FOLDER, one for each socket: the bytes that a packet capture would show, less the headers.
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>

// The C library's function of this name.
#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

namespace {

// This asks the kernel itself. The guard's getsockopt would also call TCP the local socket that stands in for a sealed
// one, whose bytes never leave the process.
bool isTcp(int socket) {
  int protocol = 0;
  socklen_t size = sizeof protocol;
  return syscall(SYS_getsockopt, socket, SOL_SOCKET, SO_PROTOCOL, &protocol, &size) == 0 && protocol == IPPROTO_TCP;
}

// Records the first `sent` bytes of the parts, and returns `sent`. The demo notices if any are lost.
ssize_t record(int socket, const iovec* parts, ssize_t sent) {
  const int savedErrno = errno;
  const char* const folder = std::getenv("TAP_FOLDER");
  if (sent > 0 && folder && isTcp(socket)) {
    char path[PATH_MAX];
    std::snprintf(path, sizeof path, "%s/%d-%d", folder, getpid(), socket);
    const int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    for (size_t left = sent; left > 0; ++parts) {
      const size_t bytes = std::min(left, parts->iov_len);
      REAL(write)(file, parts->iov_base, bytes);
      left -= bytes;
    }
    close(file);
  }
  errno = savedErrno;
  return sent;
}

ssize_t record(int socket, const void* data, size_t bytes, ssize_t sent) {
  const iovec part{const_cast<void*>(data), bytes};
  return record(socket, &part, sent);
}

}  // namespace

extern "C" {

ssize_t send(int socket, const void* data, size_t bytes, int flags) {
  return record(socket, data, bytes, REAL(send)(socket, data, bytes, flags));
}

ssize_t sendto(int socket, const void* data, size_t bytes, int flags, const sockaddr* to, socklen_t toSize) {
  return record(socket, data, bytes, REAL(sendto)(socket, data, bytes, flags, to, toSize));
}

ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  return record(socket, message->msg_iov, REAL(sendmsg)(socket, message, flags));
}

ssize_t write(int file, const void* data, size_t bytes) {
  return record(file, data, bytes, REAL(write)(file, data, bytes));
}

ssize_t writev(int file, const iovec* parts, int count) {
  return record(file, parts, REAL(writev)(file, parts, count));
}
}
