// The doctor's checks, in the order in which they run. Each adds its findings, and may throw.
#pragma once

#include <deque>
#include <map>

#include "cli/commands.h"
#include "cli/doctor/report.h"
#include "nccl/device_mode.h"
#include "net/network.h"

namespace hushring::cli {

// What one check leaves for the later ones. A member is empty if its check failed.
struct NodeFacts {
  std::optional<Settings> settings;
  std::optional<JobKey> key, admissionKey;
  std::optional<nccl::NcclRelease> ncclRelease;
  std::map<int, const nccl::Gpu*> gpus;  // those on the device engine
  std::deque<Workspace> gpuWorkspaces;   // which a closed connection may use until the network ends
  std::unique_ptr<Network> network;
};

// nccl.cc. After checkBypasses this process has the variables that the plugin would see under `hushring run`.
void checkNccl(Report& report, NodeFacts& node, const std::string& library);
void checkPlugin(Report& report);
void checkGuard(Report& report, const NodeFacts& node);
void checkNvlink(Report& report);
void checkBypasses(Report& report);
void checkEngine(Report& report, NodeFacts& node, const Settings& settings);
void checkKernels(Report& report);

// network.cc
void checkNetwork(Report& report, NodeFacts& node, const Settings& settings);
void checkUcx(Report& report, const Settings& settings);
void checkStaging(Report& report, NodeFacts& node);
void checkReducers(Report& report, const NodeFacts& node, const Settings& settings);
void checkPeer(Report& report, const NodeFacts& node, const DoctorOptions& options);

}  // namespace hushring::cli
