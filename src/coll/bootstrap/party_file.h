// The JSON file that lists the parties of a multi-party computation. docs/guide/mpc.md has the format.
#pragma once

#include "base/text.h"

namespace hushring {

struct PartyFile {
  HostAndPort address;                  // where party 0 listens
  std::vector<std::string> publicKeys;  // well-formed and distinct

  // No error message holds a key, in case a secret one has strayed into the file.
  static PartyFile load(const std::string& path);
};

}  // namespace hushring
