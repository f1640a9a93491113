#include "tune/duplex.h"

#include "tune/stopwatch.h"

namespace hushring::tuning {
namespace {

// One message on a channel.
struct Transfer {
  Channel& channel;
  const Region& region;
  Bytes bytes;
  Channel::Request* request = nullptr;
  std::optional<uint64_t> moved;

  bool done() {
    if (!request) request = channel.post(region, bytes.data(), bytes.size(), 0);
    if (request && !moved) moved = channel.test(*request);
    if (moved && *moved != bytes.size()) {
      throw Error(Error::kRemote, "the peer sent ", *moved, " bytes, and not ", bytes.size());
    }
    return moved.has_value();
  }
};

void complete(Transfer transfer) {
  spinUntil([&] { return transfer.done(); });
}

}  // namespace

Duplex::Duplex(Network& network, Workspace& workspace, PlainBootstrap& ranks, unsigned peer) {
  const std::unique_ptr<Listener> listener = network.listen(0, {});
  const Handle handle = Handle::decode(ranks.allGather(listener->handle().encode()).at(peer));
  const std::unique_ptr<Connector> connector = network.connect(0, handle, {});
  std::optional<Session> session;
  spinUntil([&] { return (session = connector->poll()).has_value(); });
  if (session) out_ = network.sender(0, std::move(*session), workspace);
  // A listener waits for ever, so first learn that every rank has connected.
  ranks.barrier();
  const Stopwatch waited;
  spinUntil([&] {
    return (session = listener->poll()) ||
           waited.microseconds() > 1e3 * static_cast<double>(settings().timeout.count());
  });
  if (!session) throw Error(Error::kRemote, "rank ", peer, " did not connect within HUSHRING_TIMEOUT");
  in_ = network.receiver(0, std::move(*session), workspace);
}

void Duplex::send(ConstBytes bytes, const Region& region) {
  complete({*out_, region, {const_cast<uint8_t*>(bytes.data()), bytes.size()}});
}

void Duplex::receive(Bytes bytes, const Region& region) { complete({*in_, region, bytes}); }

void Duplex::trade(Bytes ours, Bytes theirs) {
  Transfer sending{*out_, kHost, ours}, receiving{*in_, kHost, theirs};
  spinUntil([&] {
    const bool sent = sending.done();
    return receiving.done() && sent;
  });
}

}  // namespace hushring::tuning
