#include "mpi/variables.h"

#include <algorithm>
#include <cstdlib>

#include "base/error.h"
#include "mpi/parameter_files.h"

namespace hushring::mpi {
namespace {

using Text = std::string_view;
using Names = std::vector<Text>;

bool has(const Names& names, Text name) { return std::ranges::count(names, name) > 0; }

// A comma list of components to use, or with a leading ^ to leave out. An empty one leaves out none.
struct Selection {
  explicit Selection(Text text) : excludes(trim(text).starts_with('^')) {
    text.remove_prefix(std::min(text.find_first_not_of("^ \t"), text.size()));
    names = split(text, ',');
    excludes |= names.empty();
  }

  std::string text() const {
    std::string list = excludes ? "^" : "";
    for (size_t i = 0; i < names.size(); ++i) list += concat(i ? "," : "", names[i]);
    return list;
  }

  bool excludes;
  Names names;
};

// A variable that selects components. Either the sealed ones are listed or, where a list of those could not suit every
// release, the unsealed ones.
struct Choice {
  const char* variable;
  Text needed;    // what reaches other nodes. Whoever leaves it out counts on a network that is now closed
  Text sealed;    // the default. After a | come other names that stand for a component
  Text optional;  // sealed too, but not in every build
  Text unsealed;

  bool admits(Text name) const {
    if (!unsealed.empty()) return !has(split(unsealed, ','), name);
    const auto isNamed = [&](Text component) { return has(split(component, '|'), name); };
    return std::ranges::any_of(split(sealed, ','), isNamed) || has(split(optional, ','), name);
  }

  bool safe(const Selection& chosen) const {
    if (!chosen.excludes) return std::ranges::all_of(chosen.names, [&](Text name) { return admits(name); });
    return !unsealed.empty() &&
           std::ranges::all_of(split(unsealed, ','), [&](Text name) { return has(chosen.names, name); });
  }

  bool overrules(const Selection& chosen) const { return chosen.excludes ? has(chosen.names, needed) : !safe(chosen); }

  Selection narrow(const Selection& chosen) const {
    if (!chosen.excludes && safe(chosen)) return chosen;
    Names excluded = chosen.excludes ? chosen.names : Names();
    std::erase(excluded, needed);
    Selection result("");
    result.excludes = !unsealed.empty();
    if (result.excludes) result.names = excluded;
    for (const Text name : split(unsealed, ',')) {
      if (!has(excluded, name)) result.names.push_back(name);
    }
    for (const Text component : split(sealed, ',')) {
      const Names names = split(component, '|');
      if (std::ranges::find_first_of(names, excluded) == names.end()) result.names.push_back(names[0]);
    }
    return result;
  }
};

constexpr Choice kPml = {"OMPI_MCA_pml", "ob1", "ob1", "monitoring,v"};
constexpr Choice kBtl = {"OMPI_MCA_btl", "tcp", "self,vader|sm,tcp", "smcuda"};
constexpr Choice kOsc = {.variable = "OMPI_MCA_osc", .needed = "pt2pt", .unsealed = "ucx,portals4"};
constexpr Choice kColl = {.variable = "OMPI_MCA_coll", .unsealed = "hcoll,ucc,fca,portals4"};
// Not cuda_ipc, which also crosses NVLink between nodes.
constexpr Choice kUcx = {"UCX_TLS", "tcp", "tcp,self,posix|mm|sm|shm,sysv|mm|sm|shm,cma|sm|shm,cuda_copy,rocm_copy",
                         "knem,xpmem,gdr_copy,rocm_ipc"};
constexpr Choice kLibfabric = {"FI_PROVIDER", "tcp", "tcp", "tcp;ofi_rxm,ofi_rxm,net,sockets,shm"};
constexpr Choice kProviderOfMpich = {"MPIR_CVAR_OFI_USE_PROVIDER", "tcp", "tcp", kLibfabric.optional};

class Plan {
 public:
  // Returns whether it has overruled a choice. With `afresh` it does so for any that names what to use.
  bool confine(const Choice& choice, bool afresh = false) {
    const FileSetting wish = wishFor(choice.variable);
    const Selection chosen(wish.value);
    const bool dropped = afresh && !chosen.excludes && !has(chosen.names, choice.needed);
    const bool overruled = dropped || choice.overrules(chosen);
    set(choice.variable, choice.narrow(dropped ? Selection("") : chosen).text(), overruled ? &wish : nullptr);
    return overruled;
  }

  // UCX names an RDMA port as mlx5_0:1. With only those, its TCP would have no device.
  void freeDevicesOfUcx() {
    const FileSetting wish = wishFor("UCX_NET_DEVICES");
    const Selection chosen(wish.value);
    const auto isPort = [](Text name) { return name.find(':') != Text::npos; };
    if (!chosen.excludes && std::ranges::all_of(chosen.names, isPort)) set("UCX_NET_DEVICES", "all", &wish);
  }

  void turnOff(const char* name) {
    const FileSetting wish = wishFor(name);
    set(name, "0", wish.value.empty() ? nullptr : &wish);
  }

  void set(const char* name, const std::string& value, const FileSetting* overruled = nullptr) {
    if (const char* const old = std::getenv(name); old && old == value) return;
    variables.push_back({name, value});
    if (!overruled || overruled->ofSite) return;
    variables.back().note =
        printable(concat("overriding ", name, '=', overruled->value, overruled->file.empty() ? "" : " of ",
                         overruled->file, " with ", value, ": only MPI's TCP can be sealed"));
  }

  std::vector<Variable> variables;

 private:
  static FileSetting wishFor(const char* name) {
    if (const char* const value = std::getenv(name)) return {value};
    return settingInFiles(name).value_or(FileSetting());
  }
};

}  // namespace

std::vector<Variable> confiningVariables(Family family) {
  Plan plan;
  if (family == Family::kOpenMpi) {
    // Beside another PML, a list of BTLs was not meant to reach other nodes.
    plan.confine(kBtl, plan.confine(kPml));
    plan.confine(kOsc);
    plan.confine(kColl);
    return plan.variables;
  }
  plan.confine(kUcx);
  plan.freeDevicesOfUcx();
  // UCX would warn of each transport on our list that the machine lacks.
  if (!std::getenv("UCX_WARN_INVALID_CONFIG")) plan.set("UCX_WARN_INVALID_CONFIG", "n");
  plan.confine(kLibfabric);
  if (std::getenv(kProviderOfMpich.variable)) plan.confine(kProviderOfMpich);
  plan.turnOff("MPIR_CVAR_ENABLE_HCOLL");
  plan.turnOff("MPIR_CVAR_CH3_ENABLE_HCOLL");
  plan.set("MPIR_CVAR_NEMESIS_NETMOD", "tcp");
  return plan.variables;
}

void requireKnownComponent(std::string_view file) {
  constexpr std::pair<Text, Text> kKnown[] = {
      {"coll", "accelerator acoll adapt basic cuda ftagree han inter libnbc monitoring self sm sync tuned xhc"},
      {"osc", "monitoring pt2pt rdma sm"}};
  for (const auto& [framework, known] : kKnown) {
    const std::string prefix = concat("mca_", framework, '_');
    const Text name = file.starts_with(prefix) ? file.substr(prefix.size(), file.find('.') - prefix.size()) : "";
    if (name.empty() || has(split(known, ' '), name)) continue;
    throw Error(Error::kUsage, "Open MPI has loaded ", printable(file),
                ", which may send in clear on a network of its own. ", "Leave it out with OMPI_MCA_", framework, "=^",
                printable(name));
  }
}

void requireSealedSelection(const std::function<std::optional<std::string>(const char* framework)>& valueOf) {
  for (const Choice& choice : {kPml, kBtl, kOsc, kColl}) {
    const char* const framework = choice.variable + Text("OMPI_MCA_").size();
    const std::optional<std::string> value = valueOf(framework);
    if (!value) throw Error(Error::kUsage, "this Open MPI does not tell which ", framework, " components it uses");
    // Open MPI takes a space as part of a name, which then excludes nothing.
    if (const Selection chosen(*value); !choice.safe(chosen) || chosen.text() != *value) {
      throw Error(Error::kUsage, "Open MPI has ", framework, " = \"", printable(*value),
                  "\", which could send in clear. Something outranks ", choice.variable,
                  ", such as openmpi-mca-params-override.conf or the parameter's name with its project");
    }
  }
}

}  // namespace hushring::mpi
