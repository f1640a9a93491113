// A device's properties, which the net and CollNet tables must report alike.
#pragma once

#include "plugin/net.h"

namespace hushring::plugin {

template <int kVersion>
nccl::Result getProperties(int device, nccl::Properties<kVersion>* properties) {
  constexpr size_t kLargestMessage = size_t{1} << 30;
  net::DeviceFacts facts{};
  const nccl::Result result = net::describe(device, &facts);
  *properties = {
      .name = facts.name,
      .pciPath = facts.pciPath,
      .guid = facts.guid,
      .pointerSupport = facts.pointerSupport,
      .megabits = facts.megabits,
      .port = facts.port,
      .latency = facts.latency,
      .maxConnections = 65536,
      .maxGroupedReceives = 1,  // more would make ranks share connections
      .members = typename nccl::Properties<kVersion>::Members{1, {device}},
      .maxPointToPointBytes = kLargestMessage,
      .maxCollectiveBytes = kLargestMessage,
      .maxMultiRequests = 1,
      .rail = int16_t{-1},
      .plane = int16_t{-1},
  };
  return result;
}

}  // namespace hushring::plugin
