// The built libnccl-net-hushring.so, loaded and called as NCCL does.
#pragma once

#include <array>
#include <string>

#include "base/bytes.h"
#include "base/nccl_abi.h"

namespace hushring::perf {

// Sets a fresh HUSHRING_KEY, which later children share.
void useThrowAwayKey();

class NetPlugin {
 public:
  // As many as NCCL keeps in flight on a connection.
  static constexpr size_t kDepth = 8;

  using Handle = std::array<uint8_t, nccl::kHandleBytes>;
  struct Listener {
    void* object = nullptr;
    Handle handle{};
  };
  struct Connection {
    void* object = nullptr;
    void* region = nullptr;
    bool sends = false;
  };

  // With `onDevice` it takes the device engine and device pointers. No kernel is escorted, so the sweeper works.
  explicit NetPlugin(const std::string& interface, bool onDevice = false);

  Listener listen();
  // Connects to `peer` while it accepts on `listener`, which it then closes. Gives the sending end first. Both
  // register `memory`.
  std::array<Connection, 2> join(Handle peer, const Listener& listener, Bytes memory = {});
  void close(const Connection& connection) noexcept;

  // Null if it has to be tried again.
  void* post(const Connection& connection, Bytes buffer);
  bool finished(void* request);

 private:
  const int pointerType_;
  const nccl::NetTable<11>* table_ = nullptr;
  void* context_ = nullptr;
};

}  // namespace hushring::perf
