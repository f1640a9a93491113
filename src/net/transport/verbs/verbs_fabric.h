// InfiniBand and RoCE as a fabric. Nothing links libibverbs: it is loaded when it is first wanted.
#pragma once

#include <string>

#include "net/transport/fabric.h"
#include "net/transport/verbs/options.h"

namespace hushring::verbs {

struct Opened {
  std::unique_ptr<Fabric> fabric;
  std::vector<Interface> nics;  // in the order of their PCI addresses
  std::string description;
};

// Opens the active ports that pass `hcaList`, which is NCCL_IB_HCA. An empty `library` means the loader's, and `root`
// prefixes /sys. One that cannot be used is left out with a warning. Throws, saying why, if none is left.
Opened openFabric(const std::string& library, std::string_view hcaList, const Options& options,
                  const std::string& root);

}  // namespace hushring::verbs
