// Another NCCL net plugin as a fabric. It is called as NCCL would call it, and sees only ciphertext.
#pragma once

#include <string>

#include "net/transport/fabric.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring::inner {

struct Opened {
  std::unique_ptr<Fabric> fabric;
  std::vector<Interface> nics;  // its devices
  std::string description;
};

// `library` is a file or, as in NCCL_NET_PLUGIN, the x of libnccl-net-x.so. Throws if it cannot serve.
Opened openFabric(const std::string& library);

}  // namespace hushring::inner
