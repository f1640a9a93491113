// Which network interfaces to use, by the rules of NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY.
#pragma once

#include <string>
#include <vector>

#include "base/numa.h"
#include "net/tcp/address.h"

namespace hushring {

// A network interface, an RDMA port, or another plugin's device.
struct Interface {
  std::string name;
  Address address;
  unsigned index = 0;
  unsigned megabits = 0;  // a second; 0 if unknown
  std::string pciPath;    // empty for a virtual interface
  uint64_t guid = 0;      // 0 if unknown
  int port = 0;
  NumaNode numa;
};

// Drops the character if a list of NICs begins with it.
inline bool consume(std::string_view& list, char first) {
  if (!list.starts_with(first)) return false;
  list.remove_prefix(1);
  return true;
}

// An entry for each address of each interface that is up.
std::vector<Interface> systemInterfaces();

// One entry for each interface that matches. `names` is a comma list of prefixes; a leading ^ excludes them instead,
// and a leading = asks for whole names. Throws if nothing is left.
std::vector<Interface> chooseInterfaces(const std::vector<Interface>& all, std::string_view names,
                                        std::string_view family);

// The two above, by the environment.
std::vector<Interface> configuredInterfaces();

}  // namespace hushring
