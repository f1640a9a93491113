#include "nccl/variables.h"

#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"
#include "env/table.h"
#include "env/variables.h"
#include "net/transport/nccl_configuration.h"

namespace hushring::nccl {
namespace {

// The environment plugin that NCCL has loaded, found by repeating NCCL's search. NCCL keeps it loaded until it exits.
struct EnvironmentPlugin {
  const EnvironmentTable* table = nullptr;
  bool (*answers)() = nullptr;  // only ours has it

  EnvironmentPlugin() {
    const char* const variable = std::getenv("NCCL_ENV_PLUGIN");
    const std::string chosen = variable && *variable ? variable : "libnccl-env.so";
    if (lowercase(chosen) == "none") return;
    for (const std::string& file : {chosen, "libnccl-env-" + chosen + ".so"}) {
      const bool inProgram = lowercase(file) == "static_plugin";
      void* const library = dlopen(inProgram ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
      if (!library) continue;
      const void* found = dlsym(library, "ncclEnvPlugin_v2");
      table = static_cast<const EnvironmentTable*>(found ? found : dlsym(library, "ncclEnvPlugin_v1"));
      answers = reinterpret_cast<bool (*)()>(dlsym(library, HUSHRING_ENV_ANSWERS));
      dlclose(library);
      return;
    }
  }
};

void requireVisible(const NcclVariable& variable) {
  if (const char* const seen = seenByNccl(variable.name); seen && seen == variable.value) return;
  throw Error(Error::kUsage, "an NCCL environment plugin hides ", variable.name, '=', variable.value, ": ",
              variable.reason, ". Use `hushring run`, under which Hushring's own passes on to that plugin");
}

}  // namespace

bool foreignEnvironmentPlugin() {
  const EnvironmentPlugin plugin;
  return plugin.table && !plugin.answers;
}

bool variablesAreAnswered() {
  const EnvironmentPlugin plugin;
  return plugin.answers && plugin.answers();
}

const char* seenByNccl(const char* name) {
  const EnvironmentPlugin plugin;
  return plugin.table && plugin.table->getEnv ? plugin.table->getEnv(name) : std::getenv(name);
}

std::string NcclVariable::describeOverride() const {
  const char* const old = std::getenv(name);
  if (!old || !*old || old == value) return {};
  return concat("overriding ", name, '=', printable(old), " with ", printable(value), ": ", reason);
}

std::vector<NcclVariable> ncclVariables() {
  using enum NcclVariable::Read;
  std::vector<NcclVariable> variables;
  // First, since it depends on what the next ones replace.
  if (!socketsWanted()) variables.push_back({kOwnIbDisable, "1", kAfterInit, "the user has not turned RDMA off"});
  for (const FixedVariable* each = nextFixedVariable(nullptr); each; each = nextFixedVariable(each)) {
    variables.push_back({each->name, each->value, each->readAfterInit ? kAfterInit : kBeforeInit, each->reason});
  }
  // Unless NCCL_PROTO forces LL128 on, NCCL keeps it off wherever any rank's network buffers are in host memory, and
  // still uses it within a node.
  const std::string_view protocols = environmentValue("NCCL_PROTO");
  if (std::string safe = withoutImpliedLl128(protocols); safe != protocols) {
    variables.push_back({"NCCL_PROTO", std::move(safe), kAfterInit,
                         "a list with ^ would force LL128 on, which can corrupt data in host memory"});
  }
  return variables;
}

std::vector<NcclVariable> collNetVariables() {
  using enum NcclVariable::Read;
  return {
      {"NCCL_COLLNET_ENABLE", "1", kBeforeInit, "--collnet and HUSHRING_ALLREDUCE=hear need it"},
      {"NCCL_TUNER_PLUGIN", "libnccl-net-hushring.so", kAfterInit,
       "another tuner would take CollNet for a switch that reduces in one step"},
  };
}

bool collNetEnabled() {
  const char* const value = seenByNccl("NCCL_COLLNET_ENABLE");
  return value && std::strtol(value, nullptr, 0) == 1;
}

bool hearWanted() { return lowercase(environmentValue("HUSHRING_ALLREDUCE")) == "hear"; }

std::string withoutImpliedLl128(std::string_view protocols) {
  const std::unique_ptr<char, void (*)(void*)> safe(copyWithoutImpliedLl128(std::string(protocols).c_str()), std::free);
  if (!safe) throw std::bad_alloc();
  return safe.get();
}

void warnIfLl128IsForced() {
  if (forcesLl128(std::string(environmentValue("NCCL_PROTO")).c_str())) {
    logWarning("NCCL_PROTO forces LL128 on, which is refused between nodes unless every rank uses the device engine");
  }
}

// The form is [^][=]NAME[:PORT],...
std::string withDeviceNames(std::string_view interfaces, bool portsInNames) {
  std::string renamed;
  for (const char sign : {'^', '='}) {
    if (!interfaces.starts_with(sign)) continue;
    interfaces.remove_prefix(1);
    if (sign == '^' || !portsInNames) renamed += sign;
  }
  const std::string prefix = concat(kNetworkName, '-');
  std::istringstream list{std::string(interfaces)};  // not trimmed, as NCCL does not trim
  const char* comma = "";
  for (std::string entry; std::getline(list, entry, ',');) {
    const bool asItIs = entry.empty() || entry.starts_with(':') || entry.starts_with(prefix);
    renamed += concat(std::exchange(comma, ","), asItIs ? "" : prefix, entry);
  }
  return renamed;
}

void setVariable(const char* name, const std::string& value) {
  if (const char* const old = std::getenv(name); old && old == value) return;
  if (setenv(name, value.c_str(), 1) != 0) throw Error(Error::kSystem, "cannot set ", name, ": ", describeErrno());
}

void closeBypasses() {
  if (variablesAreAnswered()) {
    for (const NcclVariable& variable : ncclVariables()) {
      const char* const seen = seenByNccl(variable.name);
      const std::string note = seen && seen == variable.value ? variable.describeOverride() : "";
      if (!note.empty()) logWarning(note);
    }
    return;
  }
  const std::string network = lowercase(environmentValue("NCCL_NET"));
  if (!network.empty() && network != kNetworkName) return;
  if (network.empty()) {
    logWarning("NCCL_NET is not set, so NCCL will send plaintext wherever it does not load this plugin; set NCCL_NET=",
               kNetworkName, " or use `hushring run`");
  }
  for (const NcclVariable& variable : ncclVariables()) {
    if (variable.read != NcclVariable::kAfterInit) continue;
    if (const std::string note = variable.describeOverride(); !note.empty()) logWarning(note);
    setVariable(variable.name, variable.value);
    if (std::string_view(variable.name).starts_with("NCCL_")) requireVisible(variable);
  }
}

}  // namespace hushring::nccl
