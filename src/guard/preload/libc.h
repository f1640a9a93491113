// The functions that the guard wraps, as they would be without it.
#pragma once

#include <sys/epoll.h>
#include <unistd.h>

#include "guard/core_interface.h"

namespace hushring::guard {

struct Libc : SocketCalls {
  decltype(&::accept) accept;
  decltype(&::epoll_ctl) epoll_ctl;
  decltype(&::execv) execv;
  decltype(&::execve) execve;
  decltype(&::execvp) execvp;
  decltype(&::execvpe) execvpe;
  void (*_exit)(int);
};

const Libc& libc();

// Whether this library comes before libc in the search for symbols, so that all objects find its wrappers by
// themselves.
bool preloaded();
// Whether, being preloaded, it also comes before any other library that wraps `connect` or `listen`.
bool wrapsFirst();

}  // namespace hushring::guard
