// Another library's NCCL net table, in one form for ABI 8 to 12.
#pragma once

#include <memory>
#include <optional>

#include "base/nccl_abi.h"
#include "net/transport/device_staging.h"

namespace hushring::inner {

// A call that gives a pointer gives null for "not yet". All but the closes throw if the plugin reports an error.
class NetPlugin {
 public:
  using Handle = std::array<uint8_t, nccl::kHandleBytes>;

  // Loads the library, for good, and initialises its newest table.
  static std::unique_ptr<NetPlugin> load(const std::string& library);
  virtual ~NetPlugin() = default;

  virtual std::string description() const = 0;
  // Throws unless every one takes messages of this size from host memory.
  virtual std::vector<Interface> devices(size_t messageBytes) = 0;

  virtual void* listen(int device, Handle& handle) = 0;
  virtual void* connect(int device, Handle& handle) = 0;
  virtual void* accept(void* listener) = 0;
  virtual void* registerMemory(void* connection, Bytes memory) = 0;
  virtual void* send(void* connection, Bytes buffer, void* region) = 0;
  virtual void* receive(void* connection, Bytes buffer, void* region) = 0;
  // For the GPU's memory, which a plugin need not take. These three are valid after devices().
  virtual bool takesDeviceMemory(int /*device*/) const { return false; }
  // By DMA-BUF if the device and the staging have that, else by address. Nothing if the plugin refuses.
  virtual std::optional<void*> registerDeviceMemory(int /*device*/, void* /*connection*/, const DeviceStaging&) {
    return std::nullopt;
  }
  // Makes a received buffer visible to kernels. Gives a request, or null if there is nothing to wait for.
  virtual void* flush(int /*device*/, void* /*connection*/, Bytes, void* /*region*/, bool /*gpuNeedsIt*/) {
    return nullptr;
  }

  // The message's size, once the request is done.
  virtual std::optional<size_t> test(void* request) = 0;

  virtual void deregisterMemory(void* connection, void* region) noexcept = 0;
  virtual void close(void* connection, bool sending) noexcept = 0;
  virtual void closeListener(void* listener) noexcept = 0;
};

}  // namespace hushring::inner
