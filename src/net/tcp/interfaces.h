// Which network interfaces to use, by the rules of NCCL_SOCKET_IFNAME and NCCL_SOCKET_FAMILY.
#pragma once

#include <string>
#include <vector>

#include "net/tcp/address.h"

namespace hushring {

struct Interface {
  std::string name;
  Address address;
  unsigned index = 0;
  unsigned megabits = 0;  // a second; 0 if unknown
  std::string pciPath;    // empty for a virtual interface
};

// An entry for each address of each interface that is up.
std::vector<Interface> systemInterfaces();

// One entry for each interface that matches. `names` is a comma list of prefixes; a leading ^ excludes them instead,
// and a leading = asks for whole names. Throws if nothing is left.
std::vector<Interface> chooseInterfaces(const std::vector<Interface>& all, std::string_view names,
                                        std::string_view family);

// The two above, by the environment.
std::vector<Interface> configuredInterfaces();

}  // namespace hushring
