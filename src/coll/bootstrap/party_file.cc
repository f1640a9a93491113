#include "coll/bootstrap/party_file.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/file.h"
#include "crypto/job_key.h"

namespace hushring {
namespace {

using Json = nlohmann::json;

constexpr int kVersion = 1;
constexpr size_t kMaxFileBytes = 1 << 20, kMaxDepth = 16;
// Far more than a group has parties. The parser's time grows with the square of a list of objects.
constexpr size_t kMaxObjects = 1 << 12;
constexpr size_t kLongestShown = 24;  // less than a key

std::string shown(const std::string& name) {
  return name.size() > kLongestShown ? "with a long name" : concat('"', printable(name), '"');
}

Json parse(const std::string& text, const std::string& source) {
  if (trim(text).empty()) throw Error(Error::kUsage, source, " is empty");
  if (text.find('\0') != std::string::npos) {
    throw Error(Error::kUsage, source, " is UTF-16 or not text; save it as UTF-8");
  }
  // The parser would let the last of two equal names win, and a reader might see only the first.
  std::vector<std::set<std::string>> names;
  size_t objects = 0;
  const auto inspect = [&](size_t depth, Json::parse_event_t event, Json& parsed) {
    if (depth > kMaxDepth) throw Error(Error::kUsage, source, " is nested too deeply");
    if (event == Json::parse_event_t::object_start) names.emplace_back();
    if (event == Json::parse_event_t::object_end) names.pop_back();
    objects += event == Json::parse_event_t::object_end;
    if (objects > kMaxObjects) throw Error(Error::kUsage, source, " has more than ", kMaxObjects, " objects");
    if (event == Json::parse_event_t::key && !names.back().insert(parsed.get<std::string>()).second) {
      throw Error(Error::kUsage, source, " has the field ", shown(parsed), " twice in one object");
    }
    return true;
  };
  try {
    return Json::parse(text, inspect, true, true);
  } catch (const Json::exception& error) {
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);  // the exception's id
    throw Error(Error::kUsage, source,
                " is not JSON in UTF-8: ", printable(cause.substr(0, cause.find("; last read"))));
  }
}

void refuseOtherFields(const Json& object, std::initializer_list<std::string_view> known, const std::string& source) {
  for (const auto& [name, value] : object.items()) {
    if (std::ranges::count(known, name) > 0) continue;
    std::string list;
    for (const std::string_view each : known) list += concat(list.empty() ? "\"" : ", \"", each, '"');
    throw Error(Error::kUsage, source, " has an unknown field ", shown(name), "; the fields are ", list);
  }
}

std::string textAt(const Json& object, const char* name, const std::string& source) {
  const auto field = object.find(name);
  if (field == object.end() || !field->is_string()) {
    throw Error(Error::kUsage, source, " needs \"", name, "\", as a string");
  }
  return *field;
}

std::optional<HostAndPort> addressIn(const Json& object, const std::string& source, const char* whose) {
  if (!object.contains("address")) return std::nullopt;
  std::optional<HostAndPort> address = parseHostAndPort(textAt(object, "address", source));
  if (address) return address;
  throw Error(Error::kUsage, source, ": \"address\" must be ", whose, " HOST:PORT, with an IPv6 address in brackets");
}

// An address leads to one process, and the meeting's leads to party 0.
void requireDistinctAddresses(const PartyFile& file, const std::string& source) {
  std::map<std::pair<std::string, uint16_t>, uint32_t> owners = {{{file.address.host, file.address.port}, 0}};
  for (const auto& [party, address] : file.addresses) {
    const uint32_t owner = owners.try_emplace({address.host, address.port}, party).first->second;
    if (owner != party) throw Error(Error::kUsage, source, ": party ", party, " has the same address as party ", owner);
  }
}

}  // namespace

PartyFile PartyFile::load(const std::string& path) {
  const std::string source = "the party file " + path;
  const Json json = parse(readFile(path, kMaxFileBytes), source);
  if (!json.is_object()) throw Error(Error::kUsage, source, " is not a JSON object");
  const Json version = json.value("version", Json());
  if (!version.is_number()) throw Error(Error::kUsage, source, " needs \"version\": ", kVersion, ", as a number");
  if (version != kVersion) {
    throw Error(Error::kUsage, source, " has version ", version.dump(), ", and Hushring " HUSHRING_VERSION " reads ",
                kVersion);
  }
  refuseOtherFields(json, {"version", "address", "parties"}, source);

  const std::optional<HostAndPort> address = addressIn(json, source, "party 0's");
  const Json parties = json.value("parties", Json());
  if (!parties.is_array() || parties.size() < 2) {
    throw Error(Error::kUsage, source, " needs \"parties\", as a list of two or more");
  }

  PartyFile file;
  for (const Json& party : parties) {
    const std::string entry = concat(source, ": party ", file.publicKeys.size());
    if (!party.is_object()) throw Error(Error::kUsage, entry, R"( must be as in {"public_key": "x25519:..."})");
    refuseOtherFields(party, {"name", "public_key", "address"}, entry);
    const std::string key =
        formatPublicKey(parsePublicKey(textAt(party, "public_key", entry), entry + "'s public key"));
    if (const auto twin = std::ranges::find(file.publicKeys, key); twin != file.publicKeys.end()) {
      throw Error(Error::kUsage, entry, " has the same public key as party ", twin - file.publicKeys.begin());
    }
    if (const auto own = addressIn(party, entry, "its")) file.addresses.emplace(file.publicKeys.size(), *own);
    file.publicKeys.push_back(key);
  }
  if (!address && !file.addresses.contains(0)) {
    throw Error(Error::kUsage, source, " needs \"address\", as a string, at its top or for party 0");
  }
  file.address = address ? *address : file.addresses.at(0);
  requireDistinctAddresses(file, source);
  return file;
}

}  // namespace hushring
