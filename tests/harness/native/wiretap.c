// Preloaded, it stands between a process and its own sockets, where TCP, UCX and the strict plugin end in the tests.
//   WIRETAP_FILE   gets all that is sent
//   WIRETAP_FLIP   flips a bit at this offset in the first piece of memory that is sent and is long enough
#include <fcntl.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static int file = -1;
static _Atomic size_t flipAt;  // 0: no flip is due

__attribute__((constructor)) static void begin(void) {
  if (getenv("WIRETAP_FILE")) file = open(getenv("WIRETAP_FILE"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
  if (getenv("WIRETAP_FLIP")) flipAt = strtoul(getenv("WIRETAP_FLIP"), NULL, 10);
}

ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
  const size_t offset = flipAt;
  unsigned char* victim = NULL;
  size_t before = 0;
  for (size_t i = 0; i < message->msg_iovlen && offset && !victim; ++i) {
    const struct iovec part = message->msg_iov[i];
    if (part.iov_len > offset) victim = (unsigned char*)part.iov_base + offset;
    before += victim ? offset : part.iov_len;
  }
  if (victim) *victim ^= 1;
  const ssize_t sent = syscall(SYS_sendmsg, socket, message, flags);
  if (victim) *victim ^= 1;
  if (victim && sent > (ssize_t)before) flipAt = 0;

  size_t left = sent > 0 && file >= 0 ? (size_t)sent : 0;
  for (const struct iovec* part = message->msg_iov; left > 0; ++part) {
    const size_t bytes = part->iov_len < left ? part->iov_len : left;
    if (write(file, part->iov_base, bytes) != (ssize_t)bytes) abort();
    left -= bytes;
  }
  return sent;
}

ssize_t send(int socket, const void* data, size_t bytes, int flags) {
  struct iovec part = {(void*)data, bytes};
  const struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
  return sendmsg(socket, &message, flags);
}
