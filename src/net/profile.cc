#include "net/profile.h"

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace hushring {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxFileBytes = 1 << 20;

// Calls visit(JSON pointer, value, least) for every number of a profile.
template <class Visit>
void forEachNumber(Profile& profile, Visit visit) {
  constexpr double kLeastRate = 1e-6;
  if (profile.link) {
    visit("/link/latency_us", profile.link->latency, 0);
    visit("/link/gb_per_s", profile.link->rate, kLeastRate);
  }
  visit("/socket_gb_per_s", profile.socketRate, kLeastRate);
  for (const auto& [name, engine] : {std::pair("/host/", &profile.host), std::pair("/device/", &profile.device)}) {
    for (size_t i = 0; i < engine->classes.size(); ++i) {
      const std::string prefix = concat(name, EngineCost::kClassNames[i]);
      visit(prefix + "/setup_us", engine->classes[i].setUp, 0);
      visit(prefix + "/first_gb_per_s", engine->classes[i].firstRate, kLeastRate);
      visit(prefix + "/added_gb_per_s", engine->classes[i].addedRate, 0);
    }
  }
}

Json parseObject(std::string_view text, std::string_view source) {
  constexpr int kMaxDepth = 16;
  const auto limitDepth = [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kMaxDepth) throw Error(Error::kUsage, source, " is nested too deeply to be a profile");
    return true;
  };
  try {
    Json json = Json::parse(text, limitDepth, true, true);
    if (json.is_object()) return json;
  } catch (const Json::exception& error) {
    throw Error(Error::kUsage, source, " is not JSON in UTF-8: ", printable(error.what()));
  }
  throw Error(Error::kUsage, source, " is not a JSON object; `hushring tune` writes a profile");
}

}  // namespace

Profile Profile::parse(std::string_view json, std::string_view source) {
  const Json object = parseObject(json, source);
  Json entries = object.flatten();
  if (!entries.contains("/version")) {
    throw Error(Error::kUsage, source, " has no \"version\"; `hushring tune` writes a profile");
  }
  if (entries["/version"] != kVersion) {
    throw Error(Error::kUsage, source, " has version ", entries["/version"].dump(), ", and this release reads ",
                kVersion);
  }
  entries.erase("/version");

  Profile profile;
  if (object.contains("link")) {
    if (!entries.contains("/link/gb_per_s")) throw Error(Error::kUsage, source, ": /link needs gb_per_s");
    profile.link.emplace();
  }
  forEachNumber(profile, [&](const std::string& pointer, double& value, double least) {
    const auto entry = entries.find(pointer);
    if (entry == entries.end()) return;
    if (!entry->is_number() || !(*entry >= least && *entry <= 1e9)) {
      throw Error(Error::kUsage, source, ": ", pointer, " is ", entry->dump(), ", but must be a number from ", least,
                  " to 1e9");
    }
    value = *entry;
    entries.erase(pointer);
  });
  for (const auto& [pointer, value] : entries.items()) {
    logWarning(source, ": ", printable(pointer), " means nothing to this release and is ignored");
  }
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
  Json json = {{"version", kVersion}};
  Profile copy = *this;
  forEachNumber(copy,
                [&](const std::string& pointer, double value, double) { json[Json::json_pointer(pointer)] = value; });
  return json.dump(2) + '\n';
}

}  // namespace hushring
