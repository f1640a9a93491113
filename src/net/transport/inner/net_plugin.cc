#include "net/transport/inner/net_plugin.h"

#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>

#include "base/error.h"
#include "base/log.h"
#include "base/scoped_variable.h"

namespace hushring::inner {
namespace {

using nccl::Result;

[[gnu::format(printf, 5, 6)]] void forward(nccl::LogLevel level, unsigned long subsystems, const char*, int,
                                           const char* format, ...) {
  const bool warning = level == nccl::LogLevel::kWarn;
  if (!warning && (level != nccl::LogLevel::kInfo || !(subsystems & (nccl::kSubsystemInit | nccl::kSubsystemNet)))) {
    return;
  }
  char text[1024];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  logParts(warning ? LogLevel::kWarning : LogLevel::kInfo, "inner plugin: ", text);
}

// NCCL always passes its profiler's callback, so a plugin need not check for null.
Result ignoreEvent(void**, int, void*, int64_t, void*) { return Result::kSuccess; }

template <int kVersion>
class Table final : public NetPlugin {
 public:
  explicit Table(const nccl::NetTable<kVersion>& table) : table_(table), name_(table.name ? table.name : "") {
    if (name_ == "hushring") throw Error(Error::kUsage, "the library is Hushring's own; name the vendor's plugin");
    // We set this to keep plaintext off NCCL's own InfiniBand code. Plugins derived from that obey it too, so undo it.
    const ScopedVariable infiniBand("NCCL_IB_DISABLE", "0", ScopedVariable::kIfSet);
    [[maybe_unused]] void* const profiler = reinterpret_cast<void*>(ignoreEvent);
    if constexpr (kVersion >= 11) {
      check(table_.init(&context_, 0, &trafficClass_, forward, profiler), "init");
    } else if constexpr (kVersion == 10) {
      check(table_.init(forward, profiler), "init");
    } else {
      check(table_.init(forward), "init");
    }
  }

  ~Table() override {
    if constexpr (kVersion >= 11) table_.finalize(context_);
  }

  std::string description() const override { return concat(printable(name_), ", ABI ", kVersion); }

  std::vector<Interface> devices(size_t messageBytes) override {
    int count = 0;
    check(table_.devices(&count), "devices");
    if (count <= 0) throw Error(Error::kUsage, "the plugin ", name_, " has no device");
    std::vector<Interface> found;
    for (int device = 0; device < count; ++device) {
      nccl::Properties<kVersion> facts{};
      check(table_.getProperties(device, &facts), "getProperties");
      bool fits = facts.pointerSupport & nccl::kHostPointer && facts.deviceType == 0;
      if constexpr (kVersion >= 9) fits &= facts.maxPointToPointBytes >= messageBytes;
      if (!fits) {
        throw Error(Error::kUsage, "device ", device, " of the plugin ", name_, " does not carry messages of ",
                    messageBytes, " bytes in host memory without help from NCCL's kernels");
      }
      found.push_back({.name = facts.name ? facts.name : concat(device),
                       .megabits = static_cast<unsigned>(std::max(facts.megabits, 0)),
                       .pciPath = facts.pciPath ? facts.pciPath : "",
                       .guid = facts.guid,
                       .port = facts.port,
                       .numa = facts.pciPath ? NumaNode::ofDevice(facts.pciPath) : NumaNode(),
                       .latency = facts.latency > 0 ? facts.latency : 0});
      bool forcesFlush = false;
      if constexpr (kVersion >= 9) forcesFlush = facts.forceFlush != 0;
      abilities_.push_back({facts.pointerSupport, forcesFlush});
    }
    return found;
  }

  void* listen(int device, Handle& handle) override {
    void* listener = nullptr;
    if constexpr (kVersion >= 11) {
      check(table_.listen(context_, device, handle.data(), &listener), "listen");
    } else {
      check(table_.listen(device, handle.data(), &listener), "listen");
    }
    return listener;
  }

  void* connect(int device, Handle& handle) override {
    void *connection = nullptr, *deviceHandle = nullptr;
    if constexpr (kVersion >= 11) {
      check(table_.connect(context_, device, handle.data(), &connection, &deviceHandle), "connect");
    } else if constexpr (kVersion == 10) {
      check(table_.connect(device, &trafficClass_, handle.data(), &connection, &deviceHandle), "connect");
    } else {
      check(table_.connect(device, handle.data(), &connection, &deviceHandle), "connect");
    }
    return connection;
  }

  void* accept(void* listener) override {
    void *connection = nullptr, *deviceHandle = nullptr;
    check(table_.accept(listener, &connection, &deviceHandle), "accept");
    return connection;
  }

  void* registerMemory(void* connection, Bytes memory) override {
    void* region = nullptr;
    check(table_.regMr(connection, memory.data(), memory.size(), nccl::kHostPointer, &region), "regMr");
    return region;
  }

  bool takesDeviceMemory(int device) const override {
    return abilities_.at(device).pointers & (nccl::kDevicePointer | nccl::kDmaBufPointer);
  }

  std::optional<void*> registerDeviceMemory(int device, void* connection, const DeviceStaging& staging) override {
    const int pointers = abilities_.at(device).pointers;
    const Bytes memory = staging.memory;
    void* region = nullptr;
    if (pointers & nccl::kDmaBufPointer && staging.dmaBuf >= 0 && table_.regMrDmaBuf &&
        table_.regMrDmaBuf(connection, memory.data(), memory.size(), nccl::kDevicePointer, 0, staging.dmaBuf,
                           &region) == Result::kSuccess) {
      return region;
    }
    if (pointers & nccl::kDevicePointer &&
        table_.regMr(connection, memory.data(), memory.size(), nccl::kDevicePointer, &region) == Result::kSuccess) {
      return region;
    }
    return std::nullopt;
  }

  void* flush(int device, void* connection, Bytes buffer, void* region, bool gpuNeedsIt) override {
    if (!gpuNeedsIt && !abilities_[device].forcesFlush) return nullptr;
    void *request = nullptr, *data = buffer.data();
    auto size = static_cast<int>(buffer.size());
    check(table_.iflush(connection, 1, &data, &size, &region, &request), "iflush");
    return request;
  }

  void* send(void* connection, Bytes buffer, void* region) override {
    void* request = nullptr;
    const auto size = static_cast<Size>(buffer.size());
    if constexpr (kVersion >= 10) {
      check(table_.isend(connection, buffer.data(), size, 0, region, nullptr, &request), "isend");
    } else {
      check(table_.isend(connection, buffer.data(), size, 0, region, &request), "isend");
    }
    return request;
  }

  void* receive(void* connection, Bytes buffer, void* region) override {
    void *request = nullptr, *data = buffer.data();
    auto size = static_cast<Size>(buffer.size());
    int tag = 0;
    if constexpr (kVersion >= 10) {
      void* event = nullptr;
      check(table_.irecv(connection, 1, &data, &size, &tag, &region, &event, &request), "irecv");
    } else {
      check(table_.irecv(connection, 1, &data, &size, &tag, &region, &request), "irecv");
    }
    return request;
  }

  std::optional<size_t> test(void* request) override {
    int done = 0, size = 0;
    check(table_.test(request, &done, &size), "test");
    return done ? std::optional<size_t>(size) : std::nullopt;
  }

  void deregisterMemory(void* connection, void* region) noexcept override { table_.deregMr(connection, region); }
  void close(void* connection, bool sending) noexcept override {
    (sending ? table_.closeSend : table_.closeRecv)(connection);
  }
  void closeListener(void* listener) noexcept override { table_.closeListen(listener); }

 private:
  using Size = typename nccl::NetTable<kVersion>::Size;
  struct Abilities {
    int pointers;
    bool forcesFlush;
  };

  // Plugins report a dead peer as a system error too, so both map to kRemote, which the control socket then explains.
  void check(Result result, const char* call) const {
    if (result == Result::kSuccess) return;
    throw Error(result == Result::kRemoteError || result == Result::kSystemError ? Error::kRemote : Error::kSystem,
                "the plugin ", name_, " failed in ", call, " with NCCL's error ", static_cast<int>(result));
  }

  const nccl::NetTable<kVersion>& table_;
  const std::string name_;
  std::vector<Abilities> abilities_;  // by device
  void* context_ = nullptr;
  int trafficClass_ = -1;  // the only field of NCCL's net configuration; -1 is "undefined"
};

template <int kVersion>
std::unique_ptr<NetPlugin> newestTable(void* library) {
  if (const void* table = dlsym(library, concat("ncclNetPlugin_v", kVersion).c_str())) {
    return std::make_unique<Table<kVersion>>(*static_cast<const nccl::NetTable<kVersion>*>(table));
  }
  if constexpr (kVersion > 8) return newestTable<kVersion - 1>(library);
  return nullptr;
}

}  // namespace

std::unique_ptr<NetPlugin> NetPlugin::load(const std::string& library) {
  void* loaded = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!loaded) {
    std::string why = dlerror();
    if (library.find_first_of("/.") == std::string::npos) {
      loaded = dlopen(concat("libnccl-net-", library, ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
      if (!loaded) why = dlerror();
    }
    if (!loaded) throw Error(Error::kUsage, "it cannot be loaded: ", why);
  }
  std::unique_ptr<NetPlugin> plugin = newestTable<12>(loaded);
  if (!plugin) throw Error(Error::kUsage, printable(library), " has no NCCL net table of ABI 8 to 12");
  return plugin;
}

}  // namespace hushring::inner
