#include "security/fuzz/sandbox.h"

#include <netdb.h>
#include <poll.h>
#include <sys/un.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <string>

namespace hushring::fuzz {
namespace {

std::atomic<std::chrono::milliseconds> clockTime = std::chrono::milliseconds(1 << 20);
std::atomic<uint64_t> randomState;
std::atomic<uint16_t> lastPort;
thread_local WhileWaiting* waiting;

// In the abstract namespace, which a leading zero selects.
struct LocalName {
  LocalName() = default;
  LocalName(const void* of, socklen_t bytes) { std::memcpy(&address, of, bytes); }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(this); }

  sa_family_t family = AF_UNIX;
  char prefix[14] = "\0hushring";
  pid_t process = getpid();
  sockaddr_in6 address{};  // or a sockaddr_in, whose port is in the same place
};

}  // namespace

void resetSandbox() {
  randomState = 0;
  lastPort = 40'000;
}

void passTime(std::chrono::milliseconds time) { clockTime = clockTime.load() + time; }

WhileWaiting::WhileWaiting(std::function<void()> peer) : peer_(std::move(peer)) { waiting = this; }
WhileWaiting::~WhileWaiting() { waiting = nullptr; }

void WhileWaiting::wait() {
  waited_ += kStep;
  if (waited_ > 10 * kTimeout) fail("every wait ends");
  passTime(kStep);
  waiting = nullptr;
  peer_();
  waiting = this;
}

void fail(const char* property, const char* detail) {
  std::fprintf(stderr, "broken property: %s\n%s\n", property, detail);
  std::abort();
}

// Declares realName as the function itself, and begins the definition of what its callers get.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WRAP(symbol, realName, Result, ...)                 \
  Result realName(__VA_ARGS__) asm("__real_" #symbol);      \
  Result wrap_##symbol(__VA_ARGS__) asm("__wrap_" #symbol); \
  Result wrap_##symbol(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

WRAP(socket, realSocket, int, int, int type, int) { return realSocket(AF_UNIX, type, 0); }

WRAP(bind, realBind, int, int socket, const sockaddr* address, socklen_t bytes) {
  LocalName name(address, bytes);
  const bool anyPort = name.address.sin6_port == 0;
  for (;;) {
    if (anyPort) name.address.sin6_port = htons(++lastPort);
    const int status = realBind(socket, name.get(), sizeof name);
    if (status == 0 || errno != EADDRINUSE || !anyPort) return status;
  }
}

WRAP(connect, realConnect, int, int socket, const sockaddr* address, socklen_t bytes) {
  return realConnect(socket, LocalName(address, bytes).get(), sizeof(LocalName));
}

WRAP(getsockname, realSocketName, int, int socket, sockaddr* address, socklen_t* bytes) {
  LocalName name;
  socklen_t size = sizeof name;
  const int status = realSocketName(socket, name.get(), &size);
  std::memcpy(address, &name.address, *bytes = std::min<socklen_t>(*bytes, sizeof name.address));
  return status;
}

WRAP(getaddrinfo, realResolve, int, const char* host, const char* port, const addrinfo* hints, addrinfo** found) {
  addrinfo literal = *hints;
  literal.ai_flags |= AI_NUMERICHOST;
  return realResolve(host, port, &literal, found);
}

WRAP(getrandom, realRandom, ssize_t, uint8_t* bytes, size_t count, unsigned) {
  for (size_t i = 0; i < count; ++i) {
    const uint64_t state = ++randomState * 0x9E3779B97F4A7C15;
    bytes[i] = (state ^ state >> 31) * state >> 56;
  }
  return static_cast<ssize_t>(count);
}

// X25519 would be most of a handshake's time. Every input draws the same keys, so its results are remembered.
WRAP(gcry_ecc_mul_point, realMultiply, unsigned, int curve, char* result, const char* scalar, const char* point) {
  constexpr size_t kBytes = 32;
  static std::mutex mutex;
  static std::map<std::string, std::string> known;
  const std::lock_guard lock(mutex);
  if (known.size() > 1 << 14) known.clear();
  std::string& product = known[std::string(scalar, kBytes) + (point ? std::string(point, kBytes) : "")];
  if (product.empty()) {
    if (const unsigned status = realMultiply(curve, result, scalar, point)) return status;
    product.assign(result, kBytes);
  }
  product.copy(result, kBytes);
  return 0;
}

WRAP(_ZNSt6chrono3_V212steady_clock3nowEv, realNow, std::chrono::steady_clock::time_point, void) {
  return std::chrono::steady_clock::time_point(clockTime.load());
}

WRAP(sched_yield, realYield, int, void) {
  if (!waiting) return realYield();
  waiting->wait();
  return 0;
}

WRAP(nanosleep, realSleep, int, const timespec* time, timespec* left) {
  return waiting ? wrap_sched_yield() : realSleep(time, left);
}

WRAP(poll, realPoll, int, pollfd* entries, nfds_t count, int milliseconds) {
  if (!waiting || milliseconds == 0) return realPoll(entries, count, milliseconds);
  for (std::chrono::milliseconds waited{}; milliseconds < 0 || waited.count() < milliseconds; waited += kStep) {
    waiting->wait();
    if (const int ready = realPoll(entries, count, 0)) return ready;
  }
  return 0;
}

}  // namespace hushring::fuzz
