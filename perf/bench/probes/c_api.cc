// Hushring's C API, with as many messages in flight as NCCL would have.
#include <hushring/hushring.hpp>

#include "probes/contender.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

class CApi final : public Contender {
 public:
  explicit CApi(const End& end) : comm_(join(end)), peer_(end.first ? 1 : 0) {}

  void send(const Slots& slots, size_t messages) override {
    move(slots, messages, [&](Bytes slot) { return comm_.isend(slot.data(), slot.size(), peer_); });
  }
  void receive(const Slots& slots, size_t messages) override {
    move(slots, messages, [&](Bytes slot) { return comm_.irecv(slot.data(), slot.size(), peer_); });
  }

 private:
  static Comm join(const End& end) {
    const Address theirs = end.exchange(end.address);
    const std::string rendezvous = (end.first ? end.address : theirs).host() + ":29400";
    setenv("NCCL_SOCKET_IFNAME", end.interface == "lo" ? "=lo" : "bench", 1);  // every rail
    hushring_config config = HUSHRING_CONFIG_INIT;
    config.rank = end.first ? 0 : 1;
    config.size = 2;
    config.address = rendezvous.c_str();
    config.host_id = end.first ? "first" : "second";
    return Comm(config);
  }

  template <class Start>
  static void move(const Slots& slots, size_t messages, Start start) {
    std::array<Request, NetPlugin::kDepth> requests;
    for (size_t i = 0; i < messages; ++i) {
      requests[i % slots.count].wait();
      requests[i % slots.count] = start(slots[i]);
    }
    for (Request& request : requests) request.wait();
  }

  Comm comm_;
  const int peer_;
};

}  // namespace

std::unique_ptr<Contender> cApi(const End& end) { return std::make_unique<CApi>(end); }

}  // namespace hushring::perf
