// What NCCL's NCCL_IB_ variables say of paths, and the choice of a port's GID.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <optional>
#include <vector>

namespace hushring::verbs {

using Gid = std::array<uint8_t, 16>;  // on RoCE an IPv6 address, or an IPv4 one that is mapped to it

struct Options {
  // Reads the environment and nccl.conf as NCCL does. Throws for a number that no NIC could take.
  static Options fromEnvironment(std::chrono::milliseconds timeout);

  std::optional<int> gidIndex;  // for RoCE
  int roceVersion = 2;
  bool ipv6 = false;
  Gid range{};  // NCCL_IB_ADDR_RANGE, in its first `rangeBits`
  unsigned rangeBits = 0;
  int routableGidIndex = 1;  // for InfiniBand

  uint8_t trafficClass = 0, serviceLevel = 0;
  uint16_t pkeyIndex = 0;
  uint8_t ackTimeout = 20;  // a packet is sent again after 4.096 us times 2 to this power
  uint8_t retries = 7;
  bool relaxedOrdering = true;
};

struct GidEntry {
  Gid gid{};
  int roceVersion = 0;  // 0 if unknown
};

// The index of the GID to use on a RoCE port with this table, if the options name none: the first of the family and
// range, and among those of the RoCE version. Nothing if the port has no address.
std::optional<int> chooseRoceGid(const std::vector<GidEntry>& table, const Options& options);

}  // namespace hushring::verbs
