// The interface between the guard's two libraries: the small one that every process loads, and the core, which it
// loads at the first covered call.
#pragma once

#include <sys/socket.h>

namespace hushring::guard {

// The calls that must treat a stand-in as the TCP socket that it stands for.
struct SocketCalls {
  decltype(&::accept4) accept4;
  decltype(&::bind) bind;
  decltype(&::connect) connect;
  decltype(&::getpeername) getpeername;
  decltype(&::getsockname) getsockname;
  decltype(&::getsockopt) getsockopt;
  decltype(&::listen) listen;
  decltype(&::setsockopt) setsockopt;
};

// What the core is given.
struct Host {
  const char* version;  // stays first
  SocketCalls libc;
  // dup3 with O_CLOEXEC, which also moves the epoll registrations of `descriptor`.
  int (*replace)(int descriptor, int with);
  // Reports a peer that has proved that it holds the job's key.
  void (*noteNode)(const sockaddr& address);
};

struct ListenerRules {
  bool anyAddress = false;       // callers may have dialled a service or a published port
  bool loopbackInClear = false;  // connections on loopback are passed on as they are
  // A later `accept` fails if a connection breaks before its first byte. NCCL takes such a connection for a stranger's,
  // and would wait for ever for the real one.
  bool reportsLostOpening = false;
};

// See mpi/start.h.
struct MpiCalls {
  bool (*admit)(const char* library);
  bool (*confirm)(const char* library);
  void (*startWorld)(const char* library, const char* beside);
  void (*endLastSession)(const char* library, const void* session);
  bool (*allDelivered)();
};

struct Core {
  // For any descriptor. They never begin to seal one.
  SocketCalls calls;
  // For the TCP socket of a covered library.
  int (*listenSealed)(int socket, int backlog, ListenerRules rules);
  // `anyAddress` allows a listener that has that rule.
  int (*connectSealed)(int socket, const sockaddr* address, socklen_t size, bool anyAddress);
  // Sends what the process has written so far, and with `closing` ends every connection. Safe in a signal handler.
  void (*drain)(bool closing);
  // Brings HUSHRING_STATS_FILE up to date.
  void (*recordStats)();
  MpiCalls mpi;
};

}  // namespace hushring::guard

// Null if the host is of another release, or memory has run out.
extern "C" const hushring::guard::Core* hushring_guard_core(const hushring::guard::Host* host);
