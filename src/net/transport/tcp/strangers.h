// What a listening port does about sockets that have not yet said who they are.
#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace hushring {

// How many of them a process keeps, at all of its ports together. The other descriptors are for real work.
inline size_t descriptorsForStrangers() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::max<size_t>(limit.rlim_cur / 8, 1);
}

// Which to drop, of those given oldest first. A real peer writes its opening in one piece, so it has sent nothing yet.
auto likeliestStranger(auto& waiting) {
  const auto dawdler = std::ranges::find_if(waiting, [](const auto& each) { return each.received > 0; });
  return dawdler != waiting.end() ? dawdler : waiting.begin();
}

}  // namespace hushring
