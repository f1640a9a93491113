// Two processes, each on its own cores, joined by loopback or by a link of limited rate.
#pragma once

#include <functional>

#include "base/file.h"
#include "net/transport/tcp/address.h"
#include "probes/probes.h"

namespace hushring::perf {

struct End {
  bool first = true;
  Descriptor side;  // to the other end, and not over the link
  std::string interface;
  Address address;

  // Sends our value and returns the other end's, so it is a barrier too.
  template <class T>
  T exchange(T value) const {
    exchangeBytes({reinterpret_cast<uint8_t*>(&value), sizeof value});
    return value;
  }
  void exchangeBytes(Bytes bytes) const;
};

// Runs `body` at both ends, and returns at the first. The link lies in nameless network namespaces, which go with the
// processes and let every socket use Reno. Where none can be made, loopback is the machine's own.
void runPair(const Options& options, const std::function<void(const End&)>& body);

// Confines the calling thread, and those that it starts, to the index-th group of the cores that it may use.
void pin(unsigned index, unsigned cores);

}  // namespace hushring::perf
