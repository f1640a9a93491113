// Where releases of NCCL differ in ways that the plugin must allow for, beyond the version of their tables.
#pragma once

#include "nccl/release.h"

namespace hushring::nccl {

// In each comment, "it" is NCCL. An unknown release is assumed to have no quirks.
struct Quirks {
  // It has no tuner with a cost table, so the plugin cannot send an allreduce to CollNet.
  bool cannotTuneCollNet = false;
  // It forgets the plugin's name when its last communicator closes, and then asks for libnccl-net.so.
  bool forgetsPluginName = false;
  // It finalizes a communicator while splits that share its resources still use its context.
  bool finalizesSharedContexts = false;
};

inline Quirks quirksOf(const std::optional<NcclRelease>& release) {
  if (!release || release->major != 2) return {};
  const int minor = release->minor;
  return {.cannotTuneCollNet = minor < 22,
          .forgetsPluginName = minor == 28 || minor == 29,
          .finalizesSharedContexts = minor == 28 && release->patch == 3};
}

// The newest net table that both the release and the plugin know.
inline int netAbiOf(const NcclRelease& release) {
  constexpr int kFirstMinorOfEach[] = {19, 20, 24, 26, 28, 30};
  int abi = 6;
  for (const int minor : kFirstMinorOfEach) abi += release.major > 2 || release.minor >= minor;
  return abi;
}

}  // namespace hushring::nccl
