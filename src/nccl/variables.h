// The variables of env/variables.h, as the command and the net plugin set them and as NCCL sees them.
#pragma once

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

// Whether NCCL has loaded another environment plugin in place of ours. It may then not see what setenv changes.
bool foreignEnvironmentPlugin();
// Whether libnccl-env.so answers for the variables in this process.
bool variablesAreAnswered();
// As getenv, but by way of the environment plugin that NCCL has loaded.
const char* seenByNccl(const char* name);

// Does nothing if the variable has that value already, since setenv races with other threads' getenv.
void setVariable(const char* name, const std::string& value);

// Called once, from net init. Warns of each value that is overridden. Unless libnccl-env.so answers for the variables,
// it sets those that NCCL has yet to read, and throws if another environment plugin hides one. It then does nothing if
// NCCL_NET names another network, since older releases initialise the plugin even so.
void closeBypasses();

}  // namespace hushring::nccl
