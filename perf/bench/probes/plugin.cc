// Hushring as NCCL's proxy drives it: post while there is a free slot, and test the oldest request.
#include "crypto/aead.h"
#include "probes/contender.h"
#include "probes/net_plugin.h"

namespace hushring::perf {
namespace {

class Plugin final : public Contender {
 public:
  explicit Plugin(const End& end) : plugin_(end.interface) {
    const NetPlugin::Listener listener = plugin_.listen();
    connections_ = plugin_.join(end.exchange(listener.handle), listener);
  }
  ~Plugin() override {
    for (const NetPlugin::Connection& connection : connections_) plugin_.close(connection);
  }

  void send(const Slots& slots, size_t messages) override { move(connections_[0], slots, messages); }
  void receive(const Slots& slots, size_t messages) override { move(connections_[1], slots, messages); }

 private:
  void move(const NetPlugin::Connection& connection, const Slots& slots, size_t messages) {
    std::array<void*, NetPlugin::kDepth> requests{};
    for (size_t posted = 0, done = 0; done < messages;) {
      if (posted < std::min(messages, done + slots.count)) {
        void*& request = requests[posted % requests.size()];
        request = plugin_.post(connection, slots[posted]);
        if (request) ++posted;
      }
      if (done < posted && plugin_.finished(requests[done % requests.size()])) ++done;
    }
  }

  NetPlugin plugin_;
  std::array<NetPlugin::Connection, 2> connections_;
};

}  // namespace

std::unique_ptr<Contender> plugin(const End& end, Findings& findings) {
  findings.facts["host_cipher_library"] = cipherLibraryName(fastestCipherLibrary());
  return std::make_unique<Plugin>(end);
}

}  // namespace hushring::perf
