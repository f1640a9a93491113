#include "tune/link_timing.h"

#include <future>

#include "tune/stopwatch.h"

namespace hushring::tuning {
namespace {

// A stream is blocks of zeros, and then one that begins with a 1.
constexpr size_t kBlockBytes = 512 << 10;

double leadersValue(Duplex& peer, bool leads, double ours) {
  const double theirs = peer.exchange(ours);
  return leads ? ours : theirs;
}

// Polls, as a channel does.
template <class Move>
void spinThrough(Bytes bytes, Timeout timeout, Move move) {
  const Stopwatch waited;
  spinUntil([&] {
    bytes = bytes.subspan(move(bytes));
    if (bytes.empty()) return true;
    if (waited.microseconds() < 1e3 * static_cast<double>(timeout.count())) return false;
    throw Error(Error::kRemote, "the link carried too little within HUSHRING_TIMEOUT");
  });
}

void put(Socket& socket, Bytes bytes, Timeout timeout) {
  spinThrough(bytes, timeout, [&](ConstBytes rest) { return socket.write(rest); });
}

void take(Socket& socket, Bytes bytes, Timeout timeout) {
  spinThrough(bytes, timeout, [&](Bytes rest) { return socket.read(rest); });
}

}  // namespace

LinkTimer::LinkTimer(Duplex& peer, bool leads, const Address& local, const Settings& settings)
    : peer_(peer), leads_(leads), timeout_(settings.timeout), sockets_(kMaxSockets) {
  struct Invitation {
    Address address;
    std::array<uint8_t, 16> password;
  };
  if (!leads) {
    Invitation invitation = peer.exchange(Invitation());
    if (invitation.address.linkLocal()) invitation.address.scope = local.scope;
    for (size_t i = 0; i < sockets_.size(); ++i) {
      sockets_[i] = connectWithin(invitation.address, timeout_);
      PlainAcceptor::sendGreeting(*sockets_[i], invitation.password, i, timeout_);
    }
    return;
  }
  ListeningSocket listening(local, settings.ports);
  Invitation invitation{listening.address()};
  fillRandom(invitation.password);
  peer.exchange(invitation);
  PlainAcceptor acceptor(std::move(listening), invitation.password);
  for (size_t i = 0; i < sockets_.size(); ++i) {
    std::optional<PlainAcceptor::Accepted> accepted = acceptor.admit(timeout_);
    if (!accepted || accepted->number >= sockets_.size() || sockets_[accepted->number]) {
      throw Error(Error::kRemote, "the peer did not connect to ", invitation.address.text());
    }
    sockets_[accepted->number] = std::move(accepted->socket);
  }
}

double LinkTimer::halfRoundTrip(unsigned repeats) {
  std::array<uint8_t, 1> ball{};
  const double roundTrip = medianMicroseconds(repeats, [&] {
    if (leads_) put(*sockets_[0], ball, timeout_);
    take(*sockets_[0], ball, timeout_);
    if (!leads_) put(*sockets_[0], ball, timeout_);
  });
  return leadersValue(peer_, leads_, roundTrip / 2);
}

double LinkTimer::rate(unsigned sockets, std::chrono::milliseconds duration) {
  peer_.exchange(true);
  const Stopwatch watch;
  const auto stream = [&](Socket* socket) {
    std::vector<uint8_t> block(kBlockBytes);
    double bytes = 0;
    for (; block[0] == 0; bytes += kBlockBytes) {
      block[0] = watch.microseconds() >= 1e3 * static_cast<double>(duration.count());
      (leads_ ? put : take)(*socket, block, timeout_);
    }
    return bytes;
  };
  std::vector<std::future<double>> streams(sockets);
  for (size_t i = 0; i < sockets; ++i) streams[i] = std::async(std::launch::async, stream, sockets_.at(i).get());
  double bytes = 0;
  for (auto& each : streams) bytes += each.get();
  peer_.exchange(true);  // all has arrived
  return leadersValue(peer_, leads_, 1e-3 * bytes / watch.microseconds());
}

double timeMessage(Duplex& peer, bool leads, size_t bytes, unsigned repeats) {
  std::vector<uint8_t> message(bytes);
  const double roundTrip = medianMicroseconds(repeats, [&] {
    if (leads) peer.send(message);
    peer.receive(message);
    if (!leads) peer.send(message);
  });
  return leadersValue(peer, leads, roundTrip / 2);
}

}  // namespace hushring::tuning
