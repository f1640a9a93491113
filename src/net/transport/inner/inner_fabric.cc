#include "net/transport/inner/inner_fabric.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/pages.h"
#include "net/transport/inner/net_plugin.h"

namespace hushring::inner {
namespace {

// Connecting is deferred to setUp() or start(), since a plugin needs calls at both ends and the receiver may be late.
class InnerSocket final : public FabricSocket {
 public:
  InnerSocket(NetPlugin& plugin, std::mutex& mutex, const Interface& nic, int device, bool sending)
      : plugin_(plugin), mutex_(mutex), nic_(nic), device_(device), sending_(sending) {
    // The reactor makes senders, and must not wait behind a call of the plugin's that is held up in CUDA.
    if (sending) return;
    const std::lock_guard lock(mutex_);
    listener_ = plugin_.listen(device, handle_);
  }
  ~InnerSocket() override {
    stop();
    // The plugin may not have let go of a transfer that was abandoned, so its pages must never be mapped anew.
    for (const Transfer& transfer : transfers_) {
      if (transfer.request) std::ignore = regions_[transfer.region].owned.release();
    }
  }

  std::vector<uint8_t> address() const override {
    return {handle_.begin(), sending_ ? handle_.begin() : handle_.end()};
  }

  void meet(ConstBytes address) override {
    if (address.size() != (sending_ ? handle_.size() : 0)) throw Error(Error::kRemote, "the peer sent a bad handle");
    std::ranges::copy(address, handle_.begin());
  }

  void admit(Bytes memory) override { regions_.push_back({memory}); }

  Bytes allocate(size_t bytes) override {
    Pages owned = mapPages(bytes, "buffer for the plugin");
    const Bytes memory = bytesOf(owned);
    regions_.push_back({memory, std::move(owned)});
    return memory.first(bytes);
  }

  void admitDevice(const DeviceStaging& staging) override {
    if (plugin_.takesDeviceMemory(device_) && staging.suits(nic_)) offered_ = &staging;
  }
  bool reachesDevice() const override { return onDevice_ != nullptr; }

  bool needsSetUp() const override { return true; }

  bool setUp() override {
    const std::lock_guard lock(mutex_);
    if (!connect()) return false;
    for (Region& region : regions_) handleOf(region);
    return true;
  }

  // A close with a request outstanding is an abort, which some plugins answer by failing all of their connections.
  bool receivesAhead() const override { return false; }

  bool start(Part part, Bytes buffer) override {
    const std::lock_guard lock(mutex_);
    if (!connect()) return false;
    const auto region = std::ranges::find_if(regions_, [&](const Region& each) { return liesIn(buffer, each.memory); });
    if (region == regions_.end()) throw Error(Error::kInternal, "a message lies outside the fabric socket's memory");
    void* const handle = handleOf(*region);
    transfers_[part] = {
        sending_ ? plugin_.send(connection_, buffer, handle) : plugin_.receive(connection_, buffer, handle),
        static_cast<size_t>(region - regions_.begin()), buffer};
    return transfers_[part].request != nullptr;
  }

  std::optional<size_t> finish(Part part) override {
    const std::lock_guard lock(mutex_);
    Transfer& transfer = transfers_[part];
    const std::optional<size_t> size = plugin_.test(transfer.request);
    if (!size) return std::nullopt;
    transfer.request = nullptr;
    if (transfer.received) return std::exchange(transfer, {}).received;
    if (!sending_ && onDevice_ && liesIn(transfer.buffer, onDevice_->memory)) {
      transfer.received = size;
      transfer.request = plugin_.flush(device_, connection_, transfer.buffer, handleOf(regions_[transfer.region]),
                                       onDevice_->needsFlush);
    }
    return transfer.request ? std::nullopt : size;
  }

  // The ABI has no call to cancel. This is what NCCL does in an abort. The pool stays registered with other
  // connections, so a body that was being received may land at any later time.
  bool stop() noexcept override {
    if (sending_ && !connection_) return true;  // without the lock, as in the constructor
    const std::lock_guard lock(mutex_);
    for (Region& region : regions_) {
      if (region.handle) plugin_.deregisterMemory(connection_, *region.handle);
      region.handle.reset();
    }
    if (connection_) plugin_.close(std::exchange(connection_, nullptr), sending_);
    if (listener_) plugin_.closeListener(std::exchange(listener_, nullptr));
    return sending_ || !transfers_[kBody].request;
  }

 private:
  struct Region {
    Bytes memory;
    Pages owned;
    std::optional<void*> handle;  // a plugin that needs none may give null
  };

  struct Transfer {
    void* request = nullptr;  // until it is done
    size_t region = 0;
    Bytes buffer;
    std::optional<size_t> received;  // once the request is the flush that follows a receive
  };

  void* handleOf(Region& region) {
    if (!region.handle) region.handle = plugin_.registerMemory(connection_, region.memory);
    return *region.handle;
  }

  bool connect() {
    if (connection_) return true;
    connection_ = sending_ ? plugin_.connect(device_, handle_) : plugin_.accept(listener_);
    if (connection_ && listener_) plugin_.closeListener(std::exchange(listener_, nullptr));
    if (connection_ && offered_) registerDevice(*offered_);
    return connection_ != nullptr;
  }

  void registerDevice(const DeviceStaging& staging) {
    const std::optional<void*> handle = plugin_.registerDeviceMemory(device_, connection_, staging);
    if (!handle) return noteOfPinnedStaging(nic_.name, "the plugin refuses it");
    regions_.push_back({staging.memory, nullptr, handle});
    onDevice_ = &staging;
  }

  NetPlugin& plugin_;
  std::mutex& mutex_;
  const Interface& nic_;
  const int device_;
  const bool sending_;
  alignas(std::max_align_t) NetPlugin::Handle handle_{};  // a plugin may keep its state here between tries
  void *listener_ = nullptr, *connection_ = nullptr;
  std::vector<Region> regions_;
  const DeviceStaging *offered_ = nullptr, *onDevice_ = nullptr;  // the second once it is registered
  std::array<Transfer, 2> transfers_;                             // by part
};

// A plugin expects only NCCL's two threads, but any thread may call us, so calls are serialised for each device.
class InnerFabric final : public Fabric {
 public:
  InnerFabric(std::unique_ptr<NetPlugin> plugin, std::vector<Interface> nics)
      : plugin_(std::move(plugin)), nics_(std::move(nics)), mutexes_(nics_.size()) {}

  bool takesDeviceMemory(size_t nic) const override { return plugin_->takesDeviceMemory(static_cast<int>(nic)); }

  std::unique_ptr<FabricSocket> open(size_t nic, bool sending) override {
    return std::make_unique<InnerSocket>(*plugin_, mutexes_.at(nic), nics_[nic], static_cast<int>(nic), sending);
  }

 private:
  const std::unique_ptr<NetPlugin> plugin_;
  const std::vector<Interface> nics_;
  std::deque<std::mutex> mutexes_;
};

}  // namespace

Opened openFabric(const std::string& library) {
  std::unique_ptr<NetPlugin> plugin = NetPlugin::load(library);
  Opened opened{.nics = plugin->devices(FabricSocket::kMaxBodyBytes), .description = plugin->description()};
  opened.fabric = std::make_unique<InnerFabric>(std::move(plugin), opened.nics);
  return opened;
}

}  // namespace hushring::inner
