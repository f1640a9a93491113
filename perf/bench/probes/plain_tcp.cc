// The baseline: send and recv on non-blocking sockets with TCP_NODELAY, straight from and into the buffers.
#include "base/error.h"
#include "probes/contender.h"

namespace hushring::perf {
namespace {

class PlainTcp final : public Contender {
 public:
  explicit PlainTcp(SocketPair sockets) : sockets_(std::move(sockets)) {}

  void send(const Slots& slots, size_t messages) override {
    for (size_t i = 0; i < messages; ++i) {
      for (Bytes rest = slots[i]; !rest.empty();) rest = rest.subspan(sockets_.out->write(ConstBytes(rest)));
    }
  }

  void receive(const Slots& slots, size_t messages) override {
    for (size_t i = 0; i < messages; ++i) {
      for (Bytes rest = slots[i]; !rest.empty();) rest = rest.subspan(sockets_.in->read(rest));
    }
  }

 private:
  SocketPair sockets_;
};

}  // namespace

SocketPair connectSockets(const End& end) {
  ListeningSocket listening(end.address, {});
  SocketPair sockets{Socket::connect(end.exchange(listening.address()))};
  int status = EINPROGRESS;
  while (status == EINPROGRESS) status = sockets.out->connectStatus();
  if (status != 0) throw Error(Error::kRemote, "cannot connect: ", describeErrno(status));
  uint8_t greeting = 0;  // the listener accepts nobody who is silent
  while (sockets.out->write(ConstBytes(&greeting, 1)) == 0) continue;
  end.exchange(true);
  while (!sockets.in) sockets.in = listening.accept();
  while (sockets.in->read(Bytes(&greeting, 1)) == 0) continue;
  return sockets;
}

std::unique_ptr<Contender> plainTcp(const End& end, Findings&) {
  return std::make_unique<PlainTcp>(connectSockets(end));
}

}  // namespace hushring::perf
