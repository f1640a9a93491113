#include "base/profile.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace hushring {
namespace {

using Json = nlohmann::json;  // ordered_json would look keys up by linear search

constexpr size_t kMaxFileBytes = 1 << 20, kMaxWarnings = 20;
constexpr uint64_t kMaxMeasuredBytes = uint64_t{1} << 48;

// Calls visit(JSON pointer, value, least) for every number of a profile.
template <class Visit>
void forEachNumber(Profile& profile, Visit visit) {
  constexpr double kLeastRate = 1e-6;
  if (profile.link) {
    visit("/link/latency_us", profile.link->latency, 0);
    visit("/link/gb_per_s", profile.link->rate, kLeastRate);
  }
  visit("/socket_gb_per_s", profile.socketRate, kLeastRate);
  visit("/rank/message_us", profile.rank.message, 0);
  visit("/rank/sealed_gb_per_s", profile.rank.sealedRate, kLeastRate);
  visit("/rank/local_latency_us", profile.rank.localLatency, 0);
  visit("/rank/local_message_us", profile.rank.localMessage, 0);
  visit("/rank/copy_gb_per_s", profile.rank.copyRate, kLeastRate);
  visit("/rank/reduce_gb_per_s", profile.rank.reduceRate, kLeastRate);
  for (const auto& [name, engine] : {std::pair("/host/", &profile.host), std::pair("/device/", &profile.device)}) {
    for (size_t i = 0; i < engine->classes.size(); ++i) {
      const std::string prefix = concat(name, EngineCost::kClassNames[i]);
      visit(prefix + "/setup_us", engine->classes[i].setUp, 0);
      visit(prefix + "/first_gb_per_s", engine->classes[i].firstRate, kLeastRate);
      visit(prefix + "/added_gb_per_s", engine->classes[i].addedRate, 0);
    }
  }
}

// Truncates and sanitises a name or value for an error message, since the profile may come from another party.
std::string shown(std::string_view text) {
  constexpr size_t kLongest = 200;
  return printable(withoutKeys(text.substr(0, kLongest))) + (text.size() > kLongest ? "..." : "");
}

bool nestsDeeperThan(const Json& value, int levels) {
  return value.is_structured() && (levels == 0 || std::any_of(value.begin(), value.end(), [&](const Json& inner) {
                                     return nestsDeeperThan(inner, levels - 1);
                                   }));
}

// Checks the depth after parsing: with a parser callback, the time would be quadratic in a list's length.
Json parseObject(std::string_view text, std::string_view source) {
  constexpr int kMaxDepth = 17;
  Json json;
  try {
    json = Json::parse(text, nullptr, true, true);
  } catch (const Json::exception& error) {
    throw Error(Error::kUsage, source, " is not JSON in UTF-8: ", shown(error.what()));
  }
  if (nestsDeeperThan(json, kMaxDepth)) throw Error(Error::kUsage, source, " is nested too deeply to be a profile");
  if (!json.is_object()) throw Error(Error::kUsage, source, " is not a JSON object; `hushring tune` writes a profile");
  return json;
}

// Reads a profile's entries by JSON pointer, and remembers which were read so that it can warn of unknown ones.
class Entries {
 public:
  Entries(const Json& object, std::string_view source) : object_(object), source_(source) {}

  bool has(const std::string& pointer) const {
    const Json* const value = find(pointer);
    return value && isEntry(*value);
  }

  template <class Valid>
  const Json& take(const std::string& pointer, Valid valid, std::string_view what) {
    const Json* const value = find(pointer);
    if (value && valid(*value)) return **taken_.insert(value).first;
    throw Error(Error::kUsage, source_, ": ", pointer, " is ", value ? shown(value->dump()) : "missing",
                ", but must be ", what);
  }

  double number(const std::string& pointer, double least) {
    const auto valid = [&](const Json& value) { return value.is_number() && value >= least && value <= 1e9; };
    return take(pointer, valid, concat("a number from ", least, " to 1e9"));
  }

  uint64_t count(const std::string& pointer, uint64_t least, uint64_t most = UINT32_MAX) {
    const auto valid = [&](const Json& value) { return value.is_number_unsigned() && value >= least && value <= most; };
    return take(pointer, valid, concat("a whole number from ", least, " to ", most));
  }

  // The pointers to the items of a list that may be left out.
  std::vector<std::string> list(const std::string& pointer) {
    const Json* const value = find(pointer);
    if (!value) return {};
    if (!value->is_array()) throw Error(Error::kUsage, source_, ": ", pointer, " must be a list");
    taken_.insert(value);
    std::vector<std::string> items(value->size());
    for (size_t i = 0; i < items.size(); ++i) items[i] = concat(pointer, "/", i);
    return items;
  }

  void warnOfTheRest() { warnOf(object_, ""); }

 private:
  static bool isEntry(const Json& value) { return value.is_primitive() || value.empty(); }

  const Json* find(const std::string& pointer) const {
    const Json::json_pointer path(pointer);
    return object_.contains(path) ? &object_[path] : nullptr;
  }

  void warnOf(const Json& value, const std::string& pointer) {
    if (!isEntry(value)) {
      for (const auto& [name, inner] : value.items()) warnOf(inner, shown(pointer + '/' + name));
    } else if (!taken_.contains(&value) && ++warnings_ <= kMaxWarnings) {
      logWarning(source_, ": ", pointer, " means nothing to this release and is ignored");
    }
  }

  const Json& object_;
  std::string_view source_;
  std::set<const Json*> taken_;
  size_t warnings_ = 0;
};

BestAllreduce parseBestAllreduce(Entries& entries, const std::string& row) {
  const auto algorithmIn = [](const Json& value) {
    return algorithmNamed(value.is_string() ? value.get<std::string>() : "").value_or(Algorithm::kAuto);
  };
  const auto isAlgorithm = [&](const Json& value) { return algorithmIn(value) != Algorithm::kAuto; };
  BestAllreduce best;
  best.nodes = entries.count(row + "/nodes", 1);
  best.ranks = entries.count(row + "/ranks", best.nodes);
  best.bytes = entries.count(row + "/bytes", 1, kMaxMeasuredBytes);
  best.algorithm = algorithmIn(entries.take(row + "/algorithm", isAlgorithm, "an algorithm other than auto"));
  if (entries.has(row + "/leaders")) best.leaders = entries.count(row + "/leaders", 1, best.ranks / best.nodes);
  if (entries.has(row + "/short")) {
    best.bruckShort = entries.take(row + "/short", std::mem_fn(&Json::is_boolean), "true or false");
  }
  for (const std::string& factor : entries.list(row + "/factors")) {
    best.bruckFactors.push_back(entries.count(factor, 2));
  }
  return best;
}

}  // namespace

Profile Profile::parse(std::string_view json, std::string_view source) {
  const Json object = parseObject(json, source);
  if (!object.contains("version")) {
    throw Error(Error::kUsage, source, " has no \"version\"; `hushring tune` writes a profile");
  }
  if (object["version"] != kVersion) {
    throw Error(Error::kUsage, source, " has version ", shown(object["version"].dump()), ", and this release reads ",
                kVersion);
  }
  Entries entries(object, source);
  entries.number("/version", kVersion);

  Profile profile;
  if (object.contains("link")) {
    if (!entries.has("/link/gb_per_s")) throw Error(Error::kUsage, source, ": /link needs gb_per_s");
    profile.link.emplace();
  }
  forEachNumber(profile, [&](const std::string& pointer, double& value, double least) {
    if (entries.has(pointer)) value = entries.number(pointer, least);
  });
  if (entries.has("/node_cores")) profile.nodeCores = entries.count("/node_cores", 1);
  for (const std::string& row : entries.list("/exchanges")) {
    auto& times = profile.exchanges[entries.count(row + "/peers", 1)];
    const uint64_t bytes = entries.count(row + "/bytes", 1, kMaxMeasuredBytes);
    times[bytes] = entries.number(row + "/us", 0);
  }
  for (const std::string& row : entries.list("/best_allreduces")) {
    profile.bestAllreduces.push_back(parseBestAllreduce(entries, row));
  }
  entries.warnOfTheRest();
  return profile;
}

Profile Profile::load(const std::string& path) {
  std::string text;
  try {
    text = readFile(path, kMaxFileBytes);
  } catch (const Error& error) {
    throw Error(error.kind(), "HUSHRING_PROFILE: ", error.what());
  }
  return parse(text, "the profile " + path);
}

std::string Profile::json() const {
  nlohmann::ordered_json json = {{"version", kVersion}};
  Profile copy = *this;
  forEachNumber(copy, [&](const std::string& pointer, double value, double) {
    json[decltype(json)::json_pointer(pointer)] = value;
  });
  if (nodeCores) json["node_cores"] = *nodeCores;
  for (const auto& [peers, times] : exchanges) {
    for (const auto& [bytes, time] : times)
      json["exchanges"].push_back({{"peers", peers}, {"bytes", bytes}, {"us", time}});
  }
  for (const BestAllreduce& best : bestAllreduces) {
    json["best_allreduces"].push_back({{"nodes", best.nodes},
                                       {"ranks", best.ranks},
                                       {"bytes", best.bytes},
                                       {"algorithm", nameOf(best.algorithm)},
                                       {"leaders", best.leaders},
                                       {"short", best.bruckShort},
                                       {"factors", best.bruckFactors}});
  }
  return json.dump(2) + '\n';
}

}  // namespace hushring
