#include "base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <initializer_list>

#include "base/error.h"
#include "base/log.h"

namespace hushring {
namespace {

using Value = std::string_view;

template <class T>
bool keyword(Value value, T& into, std::initializer_list<std::pair<Value, T>> choices) {
  const auto choice = std::ranges::find(choices, Value(lowercase(value)), &std::pair<Value, T>::first);
  if (choice == choices.end()) return false;
  into = choice->second;
  return true;
}

template <class T>
bool within(std::optional<uint64_t> number, T& into, uint64_t least, uint64_t most) {
  if (!number || *number < least || *number > most) return false;
  into = static_cast<T>(*number);
  return true;
}

bool countOrAuto(Value value, unsigned& into, unsigned most) {
  return lowercase(value) == "auto" || within(parseCount(value), into, 1, most);
}

bool text(Value value, std::string& into) {
  into = value;
  return true;
}

bool portRange(Value value, PortRange& into) {
  if (lowercase(value) == "any") return true;
  const size_t dash = value.find('-');
  const Value first = trim(value.substr(0, dash));
  const Value last = dash == Value::npos ? first : trim(value.substr(dash + 1));
  return within(parseCount(first), into.first, 1, 65535) && within(parseCount(last), into.last, into.first, 65535);
}

bool duration(Value value, std::chrono::milliseconds& into) {
  if (value.ends_with('s') || value.ends_with('S')) value = trim(value.substr(0, value.size() - 1));
  double seconds = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), seconds, std::chars_format::fixed);
  if (error != std::errc() || end != value.end() || !(seconds >= 0.1 && seconds <= 1e6)) return false;
  into = std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  return true;
}

bool parsesAsHostAndPort(Value value) { return parseHostAndPort(value).has_value(); }

bool servers(Value value, std::vector<std::string>& into) {
  for (const Value server : split(value, ',')) {
    if (!parseHostAndPort(server)) return false;
    into.emplace_back(server);
  }
  return !into.empty() && into.size() <= kMaxAggregators;
}

bool transport(Value value, TransportChoice& choice, std::string& library) {
  using enum TransportChoice;
  const size_t colon = value.find(':');
  if (colon == Value::npos) {
    return keyword(value, choice, {{"auto", kAuto}, {"tcp", kTcp}, {"verbs", kVerbs}, {"ucx", kUcx}});
  }
  library = trim(value.substr(colon + 1));
  return keyword(trim(value.substr(0, colon)), choice, {{"verbs", kVerbs}, {"ucx", kUcx}, {"plugin", kPlugin}}) &&
         !library.empty();
}
constexpr Value kTransports = "auto, tcp, verbs, ucx, verbs:LIBRARY, ucx:LIBRARY or plugin:LIBRARY";

struct Variable {
  Value name;
  Value accepts;
  bool (*parse)(Value, Settings&);
};

const Variable kVariables[] = {
    {"HUSHRING_KEY_FILE", "a path", [](Value v, Settings& s) { return text(v, s.keyFile); }},
    {"HUSHRING_KEY", "a key", [](Value, Settings& s) { return s.keyInEnvironment = true; }},
    {"HUSHRING_ENGINE", "auto, device or host",
     [](Value v, Settings& s) {
       using enum EngineChoice;
       return keyword(v, s.engine, {{"auto", kAuto}, {"device", kDevice}, {"host", kHost}});
     }},
    {"HUSHRING_CIPHER", "aes128-gcm, aes256-gcm or chacha20-poly1305",
     [](Value v, Settings& s) {
       using enum Cipher;
       return keyword(v, s.cipher,
                      {{cipherName(kAes128Gcm), kAes128Gcm},
                       {cipherName(kAes256Gcm), kAes256Gcm},
                       {cipherName(kChaCha20Poly1305), kChaCha20Poly1305}});
     }},
    {"HUSHRING_TRANSPORT", kTransports,
     [](Value v, Settings& s) { return transport(v, s.transport, s.transportLibrary); }},
    {"HUSHRING_API_TRANSPORT", kTransports,
     [](Value v, Settings& s) { return transport(v, s.apiTransport.emplace(), s.apiTransportLibrary); }},
    {"HUSHRING_STAGING", "auto, gpu or host",
     [](Value v, Settings& s) {
       using enum StagingChoice;
       return keyword(v, s.staging, {{"auto", kAuto}, {"gpu", kGpu}, {"host", kHost}});
     }},
    // Hushring sets this itself, after the settings may have been read, so the transport reads it.
    {"HUSHRING_OWN_IB_DISABLE", "0 or 1", [](Value v, Settings&) { return v == "0" || v == "1"; }},
    {"HUSHRING_PROFILE", "a path", [](Value v, Settings& s) { return text(v, s.profile); }},
    {"HUSHRING_PORTS", "any, a port, or a range such as 40000-40999",
     [](Value v, Settings& s) { return portRange(v, s.ports); }},
    {"HUSHRING_TIMEOUT", "seconds, from 0.1 to 1000000", [](Value v, Settings& s) { return duration(v, s.timeout); }},
    {"HUSHRING_REKEY_BYTES", "a size from 32K to 64G",
     [](Value v, Settings& s) { return within(parseSize(v), s.rekeyBytes, kMinRekeyBytes, kMaxRekeyBytes); }},
    {"HUSHRING_POOL_BYTES", "a size from 1M to 2G",
     [](Value v, Settings& s) { return within(parseSize(v), s.poolBytes, 1 << 20, uint64_t{2} << 30); }},
    {"HUSHRING_THREADS", "auto, or a count from 1 to 64",
     [](Value v, Settings& s) { return countOrAuto(v, s.threads, kMaxThreads); }},
    {"HUSHRING_SOCKETS", "auto, or a count from 1 to 8",
     [](Value v, Settings& s) { return countOrAuto(v, s.sockets, kMaxSockets); }},
    {"HUSHRING_COLLNET_LEADERS", "auto, or a count from 1 to 8",
     [](Value v, Settings& s) { return countOrAuto(v, s.leaders, kMaxLeaders); }},
    {"HUSHRING_ALGO", "auto, rd, rs, ring, sl-rd, sl-rs, sl-a, ml-rd, ml-rs, ml-ring or bruck",
     [](Value v, Settings& s) {
       s.algorithm = algorithmNamed(v).value_or(Algorithm::kAuto);
       return algorithmNamed(v).has_value();
     }},
    {"HUSHRING_ALLREDUCE", "gcm or hear",
     [](Value v, Settings& s) { return keyword(v, s.hear, {{"gcm", false}, {"hear", true}}); }},
    {"HUSHRING_VERIFY", "on or off",
     [](Value v, Settings& s) { return keyword(v, s.verify, {{"on", true}, {"off", false}}); }},
    {"HUSHRING_AGGREGATOR", "a comma list of 1 to 16 HOST:PORT",
     [](Value v, Settings& s) { return servers(v, s.aggregators); }},
    {"HUSHRING_AGGREGATOR_KEY_FILE", "a path", [](Value v, Settings& s) { return text(v, s.aggregatorKeyFile); }},
    {"HUSHRING_INNER_COLLNET", "a library", [](Value v, Settings& s) { return text(v, s.innerCollNet); }},
    {"HUSHRING_PROFILER_PLUGIN", "a library", [](Value, Settings&) { return true; }},  // read where it is set
    {"HUSHRING_HOSTID", "any text", [](Value v, Settings& s) { return text(v, s.hostId); }},
    {"HUSHRING_RENDEZVOUS", "HOST:PORT",
     [](Value v, Settings& s) { return parseHostAndPort(v) && text(v, s.rendezvous); }},
    {"HUSHRING_JOB", "a name of up to 128 bytes",
     [](Value v, Settings& s) { return v.size() <= kMaxJobNameBytes && text(v, s.job); }},
    {"HUSHRING_NVLINK", "off or trusted",
     [](Value v, Settings& s) { return keyword(v, s.trustNvlink, {{"off", false}, {"trusted", true}}); }},
    {"HUSHRING_GUARD", "on or off",
     [](Value v, Settings& s) { return keyword(v, s.guard, {{"on", true}, {"off", false}}); }},
    {"HUSHRING_SUMMARY", "on or off",
     [](Value v, Settings&) {
       bool wanted = true;  // the stats read it themselves
       return keyword(v, wanted, {{"on", true}, {"off", false}});
     }},
    // The guard reads these three at each call, since it cannot link this parser.
    {"HUSHRING_SEAL", "a comma list of libraries", [](Value, Settings&) { return true; }},
    {"HUSHRING_NO_SEAL", "a comma list of libraries", [](Value, Settings&) { return true; }},
    {"HUSHRING_OPEN_STORES", "a comma list of ADDRESS:PORT",
     [](Value v, Settings&) { return std::ranges::all_of(split(v, ','), parsesAsHostAndPort); }},
    {"HUSHRING_MPI", "off, on or guard",  // the guard reads this one too
     [](Value v, Settings&) { return lowercase(v) == "off" || lowercase(v) == "on" || lowercase(v) == "guard"; }},
    {"HUSHRING_ENV_PLUGIN", "a library", [](Value, Settings&) { return true; }},  // read by libnccl-env.so
    {"HUSHRING_STATS_FILE", "a path", [](Value v, Settings& s) { return text(v, s.statsFile); }},
};

constexpr Value kPrefix = "HUSHRING_";

std::map<std::string, Value> ourEnvironment() {
  std::map<std::string, Value> variables;
  for (char** entry = environ; entry && *entry; ++entry) {
    const Value text = *entry;
    const size_t equals = text.find('=');
    if ((text.starts_with(kPrefix) || text.starts_with("SLURM_")) && equals != Value::npos) {
      variables.emplace(text.substr(0, equals), text.substr(equals + 1));
    }
  }
  return variables;
}

// Outside a step, as in a batch script that starts ranks in other allocations over ssh, the id need not be shared.
std::string slurmJob(const std::map<std::string, Value>& environment) {
  const auto valueOf = [&](const char* name) {
    const auto found = environment.find(name);
    return found == environment.end() ? Value() : trim(found->second).substr(0, kMaxJobNameBytes);
  };
  if (valueOf("SLURM_STEP_ID").empty()) return {};
  return std::string(valueOf(valueOf("SLURM_HET_JOB_ID").empty() ? "SLURM_JOB_ID" : "SLURM_HET_JOB_ID"));
}

}  // namespace

std::optional<Algorithm> algorithmNamed(std::string_view name) {
  const auto* found = std::ranges::find(kAlgorithmNames, lowercase(trim(name)));
  if (found == kAlgorithmNames.end()) return std::nullopt;
  return static_cast<Algorithm>(found - kAlgorithmNames.begin());
}

std::string_view cipherName(Cipher cipher) {
  switch (cipher) {
    case Cipher::kAes128Gcm:
      return "aes128-gcm";
    case Cipher::kAes256Gcm:
      return "aes256-gcm";
    case Cipher::kChaCha20Poly1305:
      return "chacha20-poly1305";
  }
  return "an unknown cipher";
}

Settings Settings::parse(const std::map<std::string, Value>& environment) {
  Settings parsed;
  for (const auto& [name, untrimmed] : environment) {
    const Value value = trim(untrimmed);
    const auto* variable = std::ranges::find(kVariables, Value(name), &Variable::name);
    if (variable == std::end(kVariables)) {
      if (name.starts_with(kPrefix)) logWarning(printable(name), " is not a setting of this release and is ignored");
    } else if (!value.empty() && !variable->parse(value, parsed)) {
      throw Error(Error::kUsage, name, " is \"", printable(withoutKeys(value)), "\", but must be ", variable->accepts);
    }
  }
  if (parsed.job.empty()) parsed.job = slurmJob(environment);
  if (!parsed.aggregators.empty() && !parsed.innerCollNet.empty()) {
    throw Error(Error::kUsage, "HUSHRING_AGGREGATOR and HUSHRING_INNER_COLLNET are both set, and only one can reduce");
  }
  if (!parsed.hear && (!parsed.aggregators.empty() || !parsed.innerCollNet.empty())) {
    logWarning("HUSHRING_AGGREGATOR and HUSHRING_INNER_COLLNET are ignored without HUSHRING_ALLREDUCE=hear");
  }
  return parsed;
}

// A vendor's plugin may refuse to start twice in a process, or call CUDA to connect, so it is left to NCCL by default.
Settings Settings::forApi() const {
  Settings chosen = *this;
  if (!apiTransport && transport != TransportChoice::kPlugin) return chosen;
  chosen.transport = apiTransport.value_or(TransportChoice::kAuto);
  chosen.transportLibrary = apiTransportLibrary;
  chosen.transportVariable = "HUSHRING_API_TRANSPORT";
  return chosen;
}

std::vector<std::string_view> Settings::variableNames() {
  std::vector<Value> names;
  for (const Variable& variable : kVariables) names.push_back(variable.name);
  return names;
}

const Settings& settings() {
  // Never destroyed, like all state that our threads and exit handlers use.
  static const auto* const instance = new Settings(Settings::parse(ourEnvironment()));
  return *instance;
}

std::string_view environmentValue(const char* name) {
  const char* value = std::getenv(name);
  return value ? trim(value) : Value();
}

}  // namespace hushring
