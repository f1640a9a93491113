// The JSON file that lists the parties of a multi-party computation. docs/guide/mpc.md has the format.
#pragma once

#include <map>

#include "base/text.h"

namespace hushring {

struct PartyFile {
  HostAndPort address;                        // where party 0 listens while the parties join
  std::vector<std::string> publicKeys;        // well-formed and distinct
  std::map<uint32_t, HostAndPort> addresses;  // of the parties that have their own; distinct

  // No error message holds a key, in case a secret one has strayed into the file.
  static PartyFile load(const std::string& path);
};

}  // namespace hushring
