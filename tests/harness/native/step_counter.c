/* For LD_PRELOAD: counts a process's steps, and stops it after a chosen one. A step is a call of Hushring's that
 * connects or accepts a socket or writes to one, or a call of step_counter_step. STEP_COUNTER_FILE names a file that
 * holds a struct Counter. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Keep-alives come with time and not with progress, so they are no steps. */
enum { kControlRecordBytes = 256 };

static struct Counter {
  atomic_long steps, stopAfter;
}* counter;

__attribute__((constructor)) static void load(void) {
  const char* path = getenv("STEP_COUNTER_FILE");
  const int file = path ? open(path, O_RDWR) : -1;
  counter = mmap(NULL, sizeof *counter, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (counter == MAP_FAILED) abort();
  close(file);
}

#pragma GCC visibility push(default)

void step_counter_step(void) {
  if (++counter->steps == counter->stopAfter) raise(SIGSTOP);
}

static long noted(long result, int isStep, const void* caller) {
  const int number = errno;
  Dl_info object;
  if (isStep && dladdr(caller, &object) && strstr(basename(object.dli_fname), "hushring")) step_counter_step();
  errno = number;
  return result;
}

int connect(int socket, __CONST_SOCKADDR_ARG address, socklen_t size) {
  return (int)noted(syscall(SYS_connect, socket, address.__sockaddr__, size), 1, __builtin_return_address(0));
}

int accept4(int socket, __SOCKADDR_ARG address, socklen_t* size, int flags) {
  const long result = syscall(SYS_accept4, socket, address.__sockaddr__, size, flags);
  return (int)noted(result, result >= 0, __builtin_return_address(0));
}

ssize_t send(int socket, const void* bytes, size_t count, int flags) {
  const long result = syscall(SYS_sendto, socket, bytes, count, flags, NULL, 0);
  return noted(result, result > 0 && count != kControlRecordBytes, __builtin_return_address(0));
}

ssize_t sendmsg(int socket, const struct msghdr* message, int flags) {
  const long result = syscall(SYS_sendmsg, socket, message, flags);
  return noted(result, result > 0, __builtin_return_address(0));
}
