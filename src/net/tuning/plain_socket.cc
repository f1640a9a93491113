#include "net/tuning/plain_socket.h"

#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <thread>

#include "base/error.h"

namespace hushring::tuning {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Timeout kPause{5};
constexpr size_t kMaxCallers = 64;

bool await(int descriptor, short event, Timeout timeout) {
  pollfd entry{descriptor, event, 0};
  return poll(&entry, 1, static_cast<int>(timeout.count())) != 0;
}

template <class Span, class Move>
void moveFully(const Socket& socket, Span bytes, short event, Timeout timeout, Move move) {
  try {
    while (!(bytes = bytes.subspan(move(bytes))).empty()) {
      if (!await(socket.descriptor(), event, timeout)) throw Error(Error::kRemote, "no answer within HUSHRING_TIMEOUT");
    }
  } catch (const Error& error) {
    throw Error(error.kind(), "lost the peer at ", socket.peer().text(), ": ", error.what());
  }
}

}  // namespace

Address resolve(std::string_view hostAndPort) {
  const size_t colon = hostAndPort.rfind(':');
  const uint64_t port = colon == std::string_view::npos ? 0 : parseCount(hostAndPort.substr(colon + 1)).value_or(0);
  std::string host(hostAndPort.substr(0, colon));
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty() || port < 1 || port > UINT16_MAX) {
    throw Error(Error::kUsage, '"', printable(hostAndPort), "\" is not HOST:PORT with a port from 1 to 65535");
  }
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  if (const int status = getaddrinfo(host.c_str(), nullptr, &hints, &list); status != 0) {
    throw Error(Error::kUsage, "cannot resolve ", printable(host), ": ", gai_strerror(status));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  const addrinfo* chosen = list;  // IPv4 if there is one, so that every node chooses alike
  for (const addrinfo* each = list; each && chosen->ai_family != AF_INET; each = each->ai_next) chosen = each;
  Address address = Address::from(*chosen->ai_addr).value_or(Address());
  address.port = port;
  return address;
}

std::unique_ptr<Socket> connectWithin(const Address& address, Timeout timeout) {
  const auto deadline = Clock::now() + timeout;
  for (;; std::this_thread::sleep_for(kPause * 10)) {
    std::unique_ptr<Socket> socket = Socket::connect(address);
    while (!await(socket->descriptor(), POLLOUT, kPause) && Clock::now() < deadline) continue;
    const int status = socket->connectStatus();
    if (status == 0) return socket;
    if (Clock::now() >= deadline) {
      throw Error(Error::kRemote, "cannot reach ", address.text(),
                  " within HUSHRING_TIMEOUT: ", describeErrno(status == EINPROGRESS ? ETIMEDOUT : status));
    }
  }
}

void writeFully(Socket& socket, ConstBytes bytes, Timeout timeout) {
  moveFully(socket, bytes, POLLOUT, timeout, [&](ConstBytes rest) { return socket.write(rest); });
}

void readFully(Socket& socket, Bytes bytes, Timeout timeout) {
  moveFully(socket, bytes, POLLIN, timeout, [&](Bytes rest) { return socket.read(rest); });
}

Doorway::Doorway(ListeningSocket listening, ConstBytes prefix)
    : listening_(std::move(listening)), prefix_(prefix.begin(), prefix.end()) {}

void Doorway::knock(Socket& socket, ConstBytes prefix, uint64_t number, Timeout timeout) {
  std::vector<uint8_t> greeting(prefix.size() + sizeof number);
  Writer(greeting).bytes(prefix).number(number);
  writeFully(socket, greeting, timeout);
}

std::optional<Doorway::Guest> Doorway::admit(Timeout timeout) {
  for (const auto deadline = Clock::now() + timeout; Clock::now() < deadline;) {
    if (std::unique_ptr<Socket> socket = listening_.accept()) {
      if (callers_.size() == kMaxCallers) callers_.erase(callers_.begin());
      callers_.push_back({std::move(socket), std::vector<uint8_t>(prefix_.size() + sizeof(uint64_t))});
    }
    std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
    for (Caller& caller : callers_) {
      try {
        caller.heard += caller.socket->read(Bytes(caller.greeting).subspan(caller.heard));
      } catch (const Error&) {
        caller.socket.reset();
      }
      if (caller.heard < caller.greeting.size()) continue;
      std::unique_ptr<Socket> socket = std::move(caller.socket);
      Reader greeting(caller.greeting);
      if (std::ranges::equal(greeting.take(prefix_.size()), prefix_)) {
        return Guest{std::move(socket), greeting.number<uint64_t>()};
      }
    }
    await(listening_.descriptor(), POLLIN, kPause);
  }
  return std::nullopt;
}

}  // namespace hushring::tuning
