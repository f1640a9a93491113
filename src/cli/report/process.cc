#include "cli/report/process.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/machine.h"
#include "base/prometheus.h"

namespace hushring::cli::report {
namespace {

using Json = nlohmann::json;

Json parse(const std::string& path) {
  std::ifstream file(path);
  if (!file) throw Error(Error::kUsage, "it cannot be opened: ", describeErrno());
  if (file.peek() != kJsonComment[0]) return Json::parse(file);
  std::string line;
  std::getline(file, line);
  if (!line.starts_with(kJsonComment)) throw Error(Error::kUsage, "it is not one of Hushring's stats files");
  return Json::parse(line.substr(kJsonComment.size()));
}

const Json& member(const Json& object, const char* name, bool (Json::*hasType)() const noexcept) {
  const auto found = object.find(name);
  if (found == object.end() || !(*found.*hasType)()) throw Error(Error::kUsage, "it has no valid \"", name, '"');
  return *found;
}

std::string text(const Json& object, const char* name) {
  return printable(member(object, name, &Json::is_string).get_ref<const std::string&>());
}

uint64_t number(const Json& object, const char* name) { return member(object, name, &Json::is_number_unsigned); }

void readRanks(const Json& json, Process& process) {
  if (json.contains("ranks") && json["ranks"].is_null()) return;
  Json own = member(json, "more_ranks", &Json::is_array);
  own.push_back(number(json, "rank"));
  const uint64_t ranks = number(json, "ranks");
  for (const Json& rank : own) {
    if (!rank.is_number_unsigned() || rank >= ranks || ranks > INT32_MAX) {
      throw Error(Error::kUsage, "it names an impossible rank of ", ranks);
    }
    process.ownRanks.push_back(rank);
  }
  process.ranks = ranks;
}

Process fromJson(const Json& json) {
  if (json.contains("wire_bytes_sent") && !json.contains("version")) {
    throw Error(Error::kUsage, "it is of Hushring 0.1.0, whose files name neither job nor rank");
  }
  const std::string host = text(json, "host");
  Process process{.name = processName(host, static_cast<pid_t>(number(json, "pid"))),
                  .version = text(json, "version"),
                  .job = text(json, "job"),
                  .fingerprint = text(json, "key_fingerprint"),
                  .cipher = text(json, "cipher"),
                  .engine = text(json, "engine"),
                  .transport = text(json, "transport"),
                  .guard = text(json, "guard"),
                  .error = json.contains("error") ? text(json, "error") : "",
                  .started = static_cast<int64_t>(number(json, "started") & INT64_MAX / 2),
                  .time = static_cast<int64_t>(number(json, "time") & INT64_MAX / 2),
                  .exited = member(json, "exited", &Json::is_boolean),
                  .authFailures = number(json, "auth_failures")};
  readRanks(json, process);
  for (const Json& what : member(json, "uncovered", &Json::is_array)) {
    process.uncovered.push_back(printable(what.get<std::string>()));
  }
  for (const Json& each : member(json, "peers", &Json::is_array)) {
    Process::Peer peer{text(each, "name"), text(each, "transport"), number(each, "sent_bytes"),
                       member(each, "sending_seconds", &Json::is_number)};
    process.sentBytes += peer.sentBytes;
    if (peer.transport == "guard") {
      process.guardedBytes += peer.sentBytes;
    } else {
      process.peers.push_back(std::move(peer));
    }
  }
  return process;
}

}  // namespace

Process Process::read(const std::string& path) {
  try {
    Process process = fromJson(parse(path));
    process.file = printable(path);
    return process;
  } catch (const Json::parse_error& error) {
    // The parser's own message quotes the file, which may be a key that a wildcard caught.
    throw Error(Error::kUsage, "it is not JSON, from byte ", error.byte, " on");
  } catch (const Json::exception&) {
    throw Error(Error::kUsage, "it holds a value of the wrong kind");
  }
}

}  // namespace hushring::cli::report
