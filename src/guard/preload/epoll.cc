#include "guard/preload/epoll.h"

#include <fcntl.h>

#include <array>
#include <cerrno>

#include "guard/preload/libc.h"

namespace hushring::guard {
namespace {

struct Registration {
  int epoll;
  epoll_event event;
};
using Registrations = std::array<Registration, 2>;  // the newest first

// Entries are never removed: the kernel says whether one still holds. Only the thread that registers or connects a
// descriptor touches its entry, and only the pages that are touched take memory.
std::array<Registrations, 1 << 16> table;

Registrations& registrationsOf(int descriptor) { return table[static_cast<unsigned>(descriptor) % table.size()]; }

}  // namespace

void rememberRegistration(int epoll, int descriptor, const epoll_event& event) {
  Registrations& known = registrationsOf(descriptor);
  if (known[0].epoll != epoll) known[1] = known[0];
  known[0] = {epoll, event};
}

int replaceDescriptor(int descriptor, int with) {
  Registrations held = registrationsOf(descriptor);
  for (Registration& each : held) {
    if (libc().epoll_ctl(each.epoll, EPOLL_CTL_DEL, descriptor, nullptr) != 0) each.epoll = -1;
  }
  const int result = dup3(with, descriptor, O_CLOEXEC), cause = errno;
  for (Registration& each : held) {
    if (each.epoll >= 0) libc().epoll_ctl(each.epoll, EPOLL_CTL_ADD, descriptor, &each.event);
  }
  errno = cause;
  return result;
}

}  // namespace hushring::guard
