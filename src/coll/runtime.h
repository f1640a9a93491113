// What all of a process's communicators share outside NCCL: the network, the job key and the GPUs.
#pragma once

#include "coll/bootstrap/rendezvous.h"
#include "coll/communicator.h"
#include "coll/on_demand_gpu.h"

namespace hushring {

// What is left out comes from the settings and the launcher.
struct CommunicatorConfig {
  std::optional<uint32_t> rank, ranks;
  std::string name;
  std::optional<uint64_t> creation;  // else it counts this rank's earlier attempts under the name
  std::optional<HostAndPort> address;
  Store* store = nullptr;
  std::optional<std::string> keyFile;
  std::function<std::string(uint32_t rank)> publicKeyOf;  // set for parties
  std::map<uint32_t, HostAndPort> addresses;              // see Identity
  std::optional<std::string> hostId;
  std::optional<int> device;
};

class Runtime {
 public:
  // Made at first use, again in a forked child, and never destroyed.
  static Runtime& get();

  OnDemandGpu& gpu(int device);
  std::unique_ptr<Communicator> join(const CommunicatorConfig& config);

 private:
  Runtime();
  Identity identify(const CommunicatorConfig& config);

  const ForkMark mark_;
  Network network_;
  const LocalMember::Choice choice_;
  std::mutex mutex_;
  std::optional<JobKey> defaultKey_;  // cached, since the key file may be a pipe, which can be read only once
  std::map<std::pair<std::string, uint32_t>, uint64_t> creations_;
  std::map<int, OnDemandGpu> gpus_;
};

}  // namespace hushring
