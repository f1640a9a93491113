#include "net/inner/inner_fabric.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "net/inner/net_plugin.h"

namespace hushring::inner {
namespace {

// It connects inside its first transfers, since a plugin's two ends both need calls for that, and a receiver may be
// late.
class InnerConduit final : public Conduit {
 public:
  InnerConduit(NetPlugin& plugin, std::mutex& mutex, int device, bool sending)
      : plugin_(plugin), mutex_(mutex), device_(device), sending_(sending) {
    const std::lock_guard lock(mutex_);
    if (!sending) listener_ = plugin_.listen(device, handle_);
  }
  ~InnerConduit() override { stop(); }

  std::vector<uint8_t> address() const override {
    return {handle_.begin(), sending_ ? handle_.begin() : handle_.end()};
  }

  void meet(ConstBytes address) override {
    if (address.size() != (sending_ ? handle_.size() : 0)) throw Error(Error::kRemote, "the peer sent a bad handle");
    std::ranges::copy(address, handle_.begin());
  }

  void admit(Bytes memory) override { regions_.push_back({memory}); }

  Bytes allocate(size_t bytes) override {
    // Some plugins register whole pages.
    constexpr size_t kPage = 4096;
    const size_t rounded = divideRoundingUp(bytes, kPage) * kPage;
    auto* const memory = static_cast<uint8_t*>(std::aligned_alloc(kPage, rounded));
    if (!memory) throw std::bad_alloc();
    regions_.push_back({{memory, rounded}, {memory, std::free}});
    return {memory, bytes};
  }

  bool start(Part part, Bytes buffer) override {
    const std::lock_guard lock(mutex_);
    if (!connect()) return false;
    const auto region = std::ranges::find_if(regions_, [&](const Region& each) { return liesIn(buffer, each.memory); });
    if (region == regions_.end()) throw Error(Error::kInternal, "a message lies outside the conduit's memory");
    if (!region->handle) region->handle = plugin_.registerMemory(connection_, region->memory);
    requests_[part] = sending_ ? plugin_.send(connection_, buffer, *region->handle)
                               : plugin_.receive(connection_, buffer, *region->handle);
    return requests_[part] != nullptr;
  }

  std::optional<size_t> finish(Part part) override {
    const std::lock_guard lock(mutex_);
    return plugin_.test(requests_[part]);
  }

  // The ABI has no call to cancel. This is what NCCL does in an abort.
  bool stop() noexcept override {
    const std::lock_guard lock(mutex_);
    for (Region& region : regions_) {
      if (region.handle) plugin_.deregisterMemory(connection_, *region.handle);
      region.handle.reset();
    }
    if (connection_) plugin_.close(std::exchange(connection_, nullptr), sending_);
    if (listener_) plugin_.closeListener(std::exchange(listener_, nullptr));
    return true;
  }

 private:
  struct Region {
    Bytes memory;
    std::unique_ptr<uint8_t, void (*)(void*)> owned{nullptr, std::free};
    std::optional<void*> handle;  // a plugin that needs none may give null
  };

  bool connect() {
    if (connection_) return true;
    connection_ = sending_ ? plugin_.connect(device_, handle_) : plugin_.accept(listener_);
    if (connection_ && listener_) plugin_.closeListener(std::exchange(listener_, nullptr));
    return connection_ != nullptr;
  }

  NetPlugin& plugin_;
  std::mutex& mutex_;
  const int device_;
  const bool sending_;
  alignas(std::max_align_t) NetPlugin::Handle handle_{};  // a plugin may keep its state here between tries
  void *listener_ = nullptr, *connection_ = nullptr;
  std::vector<Region> regions_;
  std::array<void*, 2> requests_{};  // by part
};

// Our callers' threads are not NCCL's two, so one of them at a time works on a device.
class InnerFabric final : public Fabric {
 public:
  InnerFabric(std::unique_ptr<NetPlugin> plugin, size_t devices) : plugin_(std::move(plugin)), mutexes_(devices) {}

  std::unique_ptr<Conduit> open(size_t nic, bool sending) override {
    return std::make_unique<InnerConduit>(*plugin_, mutexes_.at(nic), static_cast<int>(nic), sending);
  }

 private:
  const std::unique_ptr<NetPlugin> plugin_;
  std::deque<std::mutex> mutexes_;
};

}  // namespace

Opened openFabric(const std::string& library) {
  std::unique_ptr<NetPlugin> plugin = NetPlugin::load(library);
  Opened opened{.nics = plugin->devices(Conduit::kMaxBodyBytes), .description = plugin->description()};
  opened.fabric = std::make_unique<InnerFabric>(std::move(plugin), opened.nics.size());
  return opened;
}

}  // namespace hushring::inner
