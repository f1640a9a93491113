// What the plugin and its copy helper tell each other. Both come from one build, which kVersion checks.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "crypto/segment.h"

namespace hushring::helper {

inline constexpr const char* kProgramName = "hushring-copy-helper";
inline constexpr const char* kVersion = HUSHRING_VERSION;

// The two processes share this much host memory. An area holds one operand of a job, or a chunk's staging slots.
inline constexpr size_t kAreaBytes = 576 << 10, kAreas = 4, kSharedBytes = kAreas * kAreaBytes;
static_assert(kAreaBytes >= kMaxChunkSegments * kStagingSlotBytes);

// cuMem's CU_MEM_HANDLE_TYPE_FABRIC, which toolkits before 12.3 do not name.
inline constexpr int kFabricHandleType = 8;

struct Copy {
  enum Kind : uint64_t {
    kRead,
    kWrite,
    // The 32-bit words of each 128 bytes, counted from the start, appear in ascending order. So no flag of NCCL's LL or
    // LL128 protocol appears before its data.
    kWriteInOrder,
  };

  Kind kind;
  uint64_t address;  // on the device, as the helper has mapped it
  uint64_t offset;   // in the shared memory
  uint64_t bytes;
};

inline constexpr size_t kMaxCopies = kMaxChunkSegments;

// One packet on the socket, which is the helper's standard input.
struct Order {
  enum Kind : uint64_t {
    kStart,             // with the shared memory's descriptor; `handle` is the GPU's UUID
    kAttachDescriptor,  // with that of a cuMem allocation
    kAttachFabric,      // by the fabric handle of one
    kAttachIpc,         // by the IPC handle of memory from cudaMalloc
    kDetach,
    kCopy,
  };

  Kind kind;
  uint64_t address = 0, bytes = 0;
  std::array<uint8_t, 64> handle{};
  uint64_t count = 0;
  std::array<Copy, kMaxCopies> copies{};
};

// Each order gets one, once it has been carried out.
struct Reply {
  uint64_t value = 0;             // of an attached allocation its address, and of kStart the helper's process
  std::array<char, 248> error{};  // empty on success
};

}  // namespace hushring::helper
