#include "tune/plain_socket.h"

#include <poll.h>

#include <algorithm>
#include <thread>

#include "base/awake_timer.h"
#include "base/error.h"
#include "net/connection/search.h"
#include "net/transport/tcp/routing.h"
#include "net/transport/tcp/strangers.h"

namespace hushring::tuning {
namespace {

constexpr Timeout kPause{5};
constexpr size_t kMaxCallers = 64;

bool await(int descriptor, short event, Timeout timeout) {
  pollfd entry{descriptor, event, 0};
  return poll(&entry, 1, static_cast<int>(timeout.count())) != 0;
}

bool awaitAwake(int descriptor, short event, Timeout timeout) {
  if (timeout.count() < 0) return await(descriptor, event, timeout);
  for (AwakeTimer deadline(timeout); !deadline.expired();) {
    if (await(descriptor, event, deadline.nextWait())) return true;
  }
  return false;
}

template <class Span, class Move>
void moveFully(const Socket& socket, Span bytes, short event, Timeout timeout, Move move) {
  try {
    while (!(bytes = bytes.subspan(move(bytes))).empty()) {
      if (!awaitAwake(socket.descriptor(), event, timeout))
        throw Error(Error::kRemote, "no answer within HUSHRING_TIMEOUT");
    }
  } catch (const Error& error) {
    throw Error(error.kind(), "lost the peer at ", socket.peer().text(), ": ", error.what());
  }
}

}  // namespace

std::unique_ptr<Socket> connectWithin(const Address& address, Timeout timeout) {
  Dialer dialer(address, timeout);
  for (AwakeTimer deadline(stepLimit(timeout)); !deadline.expired(); std::this_thread::sleep_for(Timeout(1))) {
    if (std::unique_ptr<Socket> socket = dialer.poll()) return socket;
  }
  const int failure = dialer.takeFailure();
  throw Error(Error::kRemote, "cannot reach ", address.text(),
              " within HUSHRING_TIMEOUT: ", describeErrno(failure ? failure : ETIMEDOUT));
}

Address locate(const HostAndPort& where, Timeout timeout) {
  const std::optional<Address> literal = literalAddress(where);
  return literal ? *literal : findListener(where, std::nullopt, timeout);
}

void writeFully(Socket& socket, ConstBytes bytes, Timeout timeout) {
  moveFully(socket, bytes, POLLOUT, timeout, [&](ConstBytes rest) { return socket.write(rest); });
}

void readFully(Socket& socket, Bytes bytes, Timeout timeout) {
  moveFully(socket, bytes, POLLIN, timeout, [&](Bytes rest) { return socket.read(rest); });
}

PlainAcceptor::PlainAcceptor(ListeningSocket listening, ConstBytes prefix)
    : listening_(std::move(listening)), prefix_(prefix.begin(), prefix.end()) {}

void PlainAcceptor::sendGreeting(Socket& socket, ConstBytes prefix, uint64_t number, Timeout timeout) {
  std::vector<uint8_t> greeting(prefix.size() + sizeof number);
  Writer(greeting).bytes(prefix).number(number);
  writeFully(socket, greeting, timeout);
}

std::optional<PlainAcceptor::Accepted> PlainAcceptor::admit(Timeout timeout) {
  for (AwakeTimer deadline(stepLimit(timeout)); !deadline.expired();) {
    std::erase_if(callers_, [](const Caller& caller) { return !caller.socket; });
    if (std::unique_ptr<Socket> socket = listening_.accept()) {
      if (callers_.size() >= std::min(kMaxCallers, descriptorsForStrangers())) {
        callers_.erase(likeliestStranger(callers_));
      }
      callers_.push_back({std::move(socket), std::vector<uint8_t>(prefix_.size() + sizeof(uint64_t))});
    }
    for (Caller& caller : callers_) {
      try {
        caller.received += caller.socket->read(Bytes(caller.greeting).subspan(caller.received));
      } catch (const Error&) {
        caller.socket.reset();
      }
      if (caller.received < caller.greeting.size()) continue;
      std::unique_ptr<Socket> socket = std::move(caller.socket);
      Reader greeting(caller.greeting);
      if (std::ranges::equal(greeting.take(prefix_.size()), prefix_)) {
        return Accepted{std::move(socket), greeting.number<uint64_t>()};
      }
    }
    await(listening_.descriptor(), POLLIN, kPause);
  }
  return std::nullopt;
}

}  // namespace hushring::tuning
