// Wraps entries of the plugin's tables, so that a scenario can force a timing that is otherwise left to chance.
#pragma once

#include <chrono>
#include <functional>

namespace hazards {

// Before NCCL loads the plugin. Does nothing unless NCCL_NET_PLUGIN is hushring.
void installTaps();

// Either side of the launch of NCCL's kernel, and between the plugin's two hooks.
enum class Moment { kBeforeLaunch, kAfterLaunch };
void onceAt(Moment moment, std::function<void()> action);
// Without the hook, a scenario must say itself when a moment has come.
bool hasHook();
void reach(Moment moment);

// From now on each send is refused for so long, as if NCCL's proxy thread were not scheduled.
void holdBackSends(std::chrono::milliseconds delay);

// From now on each large write of the plugin's has a bit flipped.
void flipBitsOnTheWire();
// The buffer of the first receive that NCCL has posted since the last call, or null.
const void* takeFirstReceiveBuffer();

}  // namespace hazards
