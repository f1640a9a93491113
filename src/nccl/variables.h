// The NCCL variables that load the plugin and close the ways around it. docs/guide/nccl.md explains them for users.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace hushring::nccl {

inline constexpr const char* kNetworkName = "hushring";

struct NcclVariable {
  // When NCCL first reads it. The plugin can set only those that come after its init.
  enum Read { kBeforeInit, kAfterInit };

  const char* name;
  std::string value;
  Read read;
  std::string_view reason;

  // A sentence for the log if the environment holds another value, else empty.
  std::string describeOverride() const;
};

// The whole table, for this process's environment. Nothing in it depends on the engine.
std::vector<NcclVariable> ncclVariables();

// The variables by which a rank picks a schedule or a protocol. NCCL never checks that the ranks agree on them.
std::vector<NcclVariable> scheduleVariables();

// A bit for each of those that an environment plugin keeps NCCL from seeing as we set it.
uint8_t hiddenScheduleVariables();

// The variables that `--collnet` or HEAR adds to ncclVariables().
std::vector<NcclVariable> collNetVariables();

// By NCCL_COLLNET_ENABLE.
bool collNetEnabled();
// By HUSHRING_ALLREDUCE, even while another setting is bad.
bool hearWanted();

// An NCCL_PROTO in which LL128 is on only where it is named. NCCL turns it on for any "^" list that omits it.
std::string withoutImpliedLl128(std::string_view protocols);

// Used by the `hushring` command. The plugin itself refuses LL128 where NCCL comes to use it in host memory.
void warnIfLl128IsForced();

// An NCCL_OOB_NET_IFNAME that picks among our devices as `interfaces` picks among those of NCCL's own network. A device
// that has a port in its name can only be matched by its start.
std::string withDeviceNames(std::string_view interfaces, bool portsInNames);

// With an environment plugin loaded, NCCL may not see what setenv changes.
bool environmentPluginLoaded();

// Does nothing if the variable has that value already, since setenv races with other threads' getenv.
void setVariable(const char* name, const std::string& value);

// Called once, from net init: sets what NCCL has yet to read, and warns of what it is too late for. Does nothing if
// NCCL_NET names another network, since older releases initialise the plugin even then.
void closeBypasses();

}  // namespace hushring::nccl
