#include "nccl/variables.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace hushring::nccl {
namespace {

// One entry of NCCL_PROTO: [FUNCTION:][^]PROTOCOL,...
struct ProtocolList {
  std::string_view list;  // within the entry
  bool excludes, namesLl128;

  // NCCL skips empty fields between colons, and ignores all after the second.
  explicit ProtocolList(std::string_view entry) : list(entry.substr(0, 0)) {
    size_t end = 0;
    for (int field = 0; field < 2; ++field) {
      const size_t begin = entry.find_first_not_of(':', end);
      if (begin == std::string_view::npos) break;
      end = std::min(entry.find(':', begin), entry.size());
      list = entry.substr(begin, end - begin);
    }
    excludes = list.starts_with('^');
    // Not trimmed, as NCCL does not take " LL128" for LL128 either.
    namesLl128 = concat(',', lowercase(list.substr(excludes)), ',').find(",ll128,") != std::string::npos;
  }
};

// NCCL's environment plugin table, which is the same in versions 1 and 2.
struct EnvironmentTable {
  const char* name;
  void *init, *finalize;
  const char* (*getEnv)(const char* name);
};

// The table of the environment plugin that NCCL has loaded, found by repeating NCCL's search.
const EnvironmentTable* environmentTable() {
  if (!environmentPluginLoaded()) return nullptr;
  const std::string chosen(environmentValue("NCCL_ENV_PLUGIN"));
  for (const std::string& file : {chosen.empty() ? "libnccl-env.so" : chosen, "libnccl-env-" + chosen + ".so"}) {
    void* const library = dlopen(lowercase(file) == "static_plugin" ? nullptr : file.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    if (!library) continue;
    const void* table = dlsym(library, "ncclEnvPlugin_v2");
    if (!table) table = dlsym(library, "ncclEnvPlugin_v1");
    dlclose(library);
    return static_cast<const EnvironmentTable*>(table);
  }
  return nullptr;
}

}  // namespace

bool environmentPluginLoaded() {
  const std::string_view chosen = environmentValue("NCCL_ENV_PLUGIN");
  if (!chosen.empty()) return lowercase(chosen) != "none";
  void* const library = dlopen("libnccl-env.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library) dlclose(library);
  return library;
}

std::string NcclVariable::describeOverride() const {
  const char* const old = std::getenv(name);
  if (!old || !*old || old == value) return {};
  return concat("overriding ", name, '=', printable(old), " with ", printable(value), ": ", reason);
}

std::vector<NcclVariable> scheduleVariables() {
  using enum NcclVariable::Read;
  return {
      {"NCCL_ALLGATHERV_ENABLE", "0", kAfterInit,
       "broadcasts would launch without the device engine's worker, and all ranks must schedule them alike"},
      {"NCCL_PXN_DISABLE", "1", kAfterInit,
       "a GPU that relays another's sends runs no worker for them, and all ranks must route them alike"},
      {"NCCL_LL128_C2C", "0", kAfterInit, "on Grace, NCCL would use LL128 in host memory, where it can corrupt data"},
  };
}

uint8_t hiddenScheduleVariables() {
  const EnvironmentTable* const table = environmentTable();
  if (!table || !table->getEnv) return 0;
  uint8_t hidden = 0;
  for (unsigned bit = 0; const NcclVariable& variable : scheduleVariables()) {
    const char* const seen = table->getEnv(variable.name);
    hidden |= (!seen || seen != variable.value) << bit++;
  }
  return hidden;
}

std::vector<NcclVariable> ncclVariables() {
  using enum NcclVariable::Read;
  constexpr std::string_view kNvlink = "NVLink between nodes would carry plaintext";
  constexpr std::string_view kOneSided = "NCCL's one-sided back ends (GIN, RMA) ignore NCCL_NET and send plaintext";
  std::vector<NcclVariable> variables = {
      // NCCL_NET is not set from init, even for later communicators: a split that shares resources would compare its
      // network's name with its parent's, which is null.
      {"NCCL_NET", kNetworkName, kBeforeInit, "with any other network, or a free choice, NCCL may send plaintext"},
      // The short name, as NCCL takes no path before 2.21.
      {"NCCL_NET_PLUGIN", kNetworkName, kBeforeInit, "NCCL must load libnccl-net-hushring.so"},
      {"NCCL_NET_PLUGIN_REF_COUNT", "1", kBeforeInit,
       "NCCL 2.28 and 2.29 otherwise forget the plugin when their last communicator closes"},
      {"NCCL_ENV_PLUGIN", "none", kBeforeInit, "an environment plugin could hide these variables from NCCL"},
      {"NCCL_MNNVL_ENABLE", "0", kAfterInit, kNvlink},
      {"NCCL_MNNVL", "0", kAfterInit, kNvlink},  // its name in 2.20
      {"NCCL_IB_DISABLE", "1", kAfterInit, kOneSided},
      {"NCCL_GIN_PLUGIN", "none", kAfterInit, kOneSided},
      {"NCCL_RMA_PLUGIN", "none", kAfterInit, kOneSided},
      {"NCCL_GIN_ENABLE", "0", kAfterInit, kOneSided},
      {"NCCL_RMA_DISABLE", "1", kAfterInit, kOneSided},
      {"NCCL_GDRCOPY_ENABLE", "0", kBeforeInit, "with it NCCL 2.32 starts a one-sided back end on plain sockets"},
  };
  std::ranges::move(scheduleVariables(), std::back_inserter(variables));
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
  return std::strtol(std::string(environmentValue("NCCL_COLLNET_ENABLE")).c_str(), nullptr, 0) == 1;
}

bool hearWanted() { return lowercase(environmentValue("HUSHRING_ALLREDUCE")) == "hear"; }

std::string withoutImpliedLl128(std::string_view protocols) {
  std::string safe;
  bool changed = false;
  for (const std::string_view entry : split(protocols, ';')) {
    if (!safe.empty()) safe += ';';
    safe += entry;
    if (const auto [list, excludes, namesLl128] = ProtocolList(entry); excludes && !namesLl128) {
      safe.insert(safe.size() - (entry.end() - list.end()), list == "^" || list.ends_with(',') ? "LL128" : ",LL128");
      changed = true;
    }
  }
  return changed ? safe : std::string(protocols);
}

void warnIfLl128IsForced() {
  const auto forces = [](std::string_view entry) {
    const ProtocolList list(entry);
    return list.namesLl128 && !list.excludes;
  };
  if (std::ranges::any_of(split(environmentValue("NCCL_PROTO"), ';'), forces)) {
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
  }
  if (environmentPluginLoaded()) {
    logWarning(
        "an NCCL environment plugin may hide the variables that keep plaintext off NVLink between nodes, GIN "
        "and RMA; set NCCL_ENV_PLUGIN=none or use `hushring run`");
  }
}

}  // namespace hushring::nccl
