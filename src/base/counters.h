// The process's counters. Their names are a stable interface: see docs/reference/settings.md.
#pragma once

#include <cstdint>

namespace hushring {

// X(enumerator, name in the JSON). Byte counters count payload, except the two wire_bytes counters.
#define HUSHRING_COUNTERS(X)                   \
  X(kSealedBytesDevice, "sealed_bytes_device") \
  X(kSealedBytesHost, "sealed_bytes_host")     \
  X(kOpenedBytesDevice, "opened_bytes_device") \
  X(kOpenedBytesHost, "opened_bytes_host")     \
  X(kStagedBytesDevice, "staged_bytes_device") \
  X(kMaskedBytes, "masked_bytes")              \
  X(kMaskFallbacks, "mask_fallbacks")          \
  X(kCollnetAllreduces, "collnet_allreduces")  \
  X(kCollectives, "collectives")               \
  X(kNetworkRounds, "network_rounds")          \
  X(kSharedMemoryBytes, "shared_memory_bytes") \
  X(kWireBytesSent, "wire_bytes_sent")         \
  X(kWireBytesReceived, "wire_bytes_received") \
  X(kMessagesSent, "messages_sent")            \
  X(kMessagesReceived, "messages_received")    \
  X(kConnections, "connections")               \
  X(kStrangers, "strangers")                   \
  X(kRekeys, "rekeys")                         \
  X(kAuthFailures, "auth_failures")            \
  X(kEscortLaunches, "escort_launches")        \
  X(kSweeperLaunches, "sweeper_launches")      \
  X(kHelperBytes, "helper_bytes")              \
  X(kStalls, "stalls")

enum class Counter {
#define HUSHRING_ENUMERATOR(enumerator, name) enumerator,
  HUSHRING_COUNTERS(HUSHRING_ENUMERATOR)
#undef HUSHRING_ENUMERATOR
};

inline constexpr const char* kCounterNames[] = {
#define HUSHRING_NAME(enumerator, name) name,
    HUSHRING_COUNTERS(HUSHRING_NAME)
#undef HUSHRING_NAME
};

void count(Counter counter, uint64_t amount = 1) noexcept;
uint64_t counted(Counter counter) noexcept;
void resetCounters() noexcept;

}  // namespace hushring
