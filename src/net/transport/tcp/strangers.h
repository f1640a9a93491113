// Limits on accepted sockets that have not yet identified themselves.
#pragma once

#include <sys/resource.h>

#include <algorithm>

namespace hushring {

// How many such sockets a process keeps, over all of its ports, so that most descriptors stay free for real work.
inline size_t descriptorsForStrangers() {
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  return std::max<size_t>(limit.rlim_cur / 8, 1);
}

// Picks the socket to drop from a list that is oldest first. A real peer writes its opening in one piece, so a socket
// with a partial opening goes first, else the oldest.
auto likeliestStranger(auto& waiting) {
  const auto partial = std::ranges::find_if(waiting, [](const auto& each) { return each.received > 0; });
  return partial != waiting.end() ? partial : waiting.begin();
}

}  // namespace hushring
