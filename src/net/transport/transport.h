// Which transport a process uses, and on which NICs. docs/guide/networks.md has the rules.
#pragma once

#include "base/settings.h"
#include "net/transport/fabric.h"
#include "net/transport/tcp/interfaces.h"

namespace hushring {

// A set of transports. Of those that both ends have, a connection takes the highest.
enum Transports : uint8_t { kTcp = 1, kUcx = 2, kInnerPlugin = 4, kVerbs = 8, kVerbsOrTcp = kVerbs | kTcp };

// "tcp", "ucx", "plugin" or "verbs", for the highest of the set.
std::string_view transportName(Transports set);

struct Transport {
  // What the choice looks at besides the settings.
  struct Machine {
    std::string root;  // prefixes /sys and /dev
    std::string hcaList, ucxDevices, ucxTransports;
    std::vector<Interface> interfaces;  // all that are up
    bool socketsWanted = false;
    uint64_t lockableBytes = UINT64_MAX;

    static Machine fromEnvironment();
  };

  Transports accepted = kTcp;
  std::unique_ptr<Fabric> fabric;
  // A fabric's NICs carry the address of the interface that makes their connections.
  std::vector<Interface> nics;
  std::string reason;  // for the log

  // `interfaces` are those chosen for TCP. Throws if the settings name a transport that cannot be had.
  static Transport choose(const Settings& settings, std::vector<Interface> interfaces, const Machine& machine);

  DeviceStagingPlan planDeviceStaging(const Settings& settings) const;
};

// The RDMA ports that pass NCCL_IB_HCA and UCX's own variables.
std::vector<Interface> chosenRdmaPorts(const Transport::Machine& machine);

}  // namespace hushring
