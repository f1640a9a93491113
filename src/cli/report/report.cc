// `hushring report`: prints the findings for people or as JSON.
#include <algorithm>
#include <filesystem>
#include <iomanip>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/report/findings.h"

namespace hushring::cli {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;
using report::Findings;
using Row = std::vector<std::string>;

constexpr size_t kMostRows = 20;  // of each list for people

// A folder stands for the stats files in it.
std::vector<std::string> filesIn(const std::vector<std::string>& paths) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    if (std::error_code ignored; !fs::is_directory(path, ignored)) {
      files.push_back(path);
      continue;
    }
    for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(path), {})) {
      if (file.extension() == ".json" || file.extension() == ".prom") files.push_back(file);
    }
  }
  return files;
}

std::string inUnits(double bytes) {
  constexpr const char* kUnits[] = {"B", "kB", "MB", "GB", "TB", "PB"};
  size_t unit = 0;
  for (; bytes >= 1000 && unit + 1 < std::size(kUnits); ++unit) bytes /= 1000;
  return concat(std::fixed, std::setprecision(unit > 0), bytes, ' ', kUnits[unit]);
}

// The first row is the heading. Empty if there is no other.
std::string table(std::vector<Row> rows) {
  if (rows.size() < 2) return {};
  const size_t cut = rows.size() - std::min(rows.size(), kMostRows + 1);
  rows.resize(rows.size() - cut);
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text = "\n";
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) text += row[i] + std::string(widths[i] + 2 - row[i].size(), ' ');
    text += row.back() + '\n';
  }
  return cut == 0 ? text : concat(text, "and ", cut, " more, which --json lists\n");
}

std::string asText(const Findings& findings) {
  std::vector<Row> groups = {{"Engine", "Transport", "Cipher", "Guard", "Version", "Sent", "By the guard", "Who"}};
  for (const auto& [setup, group] : findings.groups) {
    groups.push_back({setup.engine, setup.transport, setup.cipher, setup.guard, setup.version,
                      inUnits(static_cast<double>(group.sentBytes)), inUnits(static_cast<double>(group.guardedBytes)),
                      group.who.text()});
  }
  std::vector<Row> slow = {{"Slow peer", "Took", "Median", "Waited for", "Who"}};
  for (const Findings::SlowPeer& peer : findings.slowPeers) {
    slow.push_back({peer.name, inUnits(peer.bytesPerSecond) + "/s", inUnits(findings.usualBytesPerSecond) + "/s",
                    concat(std::fixed, std::setprecision(1), peer.seconds, " s"), peer.who.text()});
  }
  std::vector<Row> inClear = {{"Left in clear", "By"}}, problems = {{"Problems"}}, notes = {{"Notes"}};
  for (const auto& [what, who] : findings.inClear) inClear.push_back({what, who.text()});
  for (const Findings::Problem& problem : findings.problems) {
    problems.push_back({concat(problem.file, problem.file.empty() ? "" : ": ", problem.detail)});
  }
  for (const std::string& note : findings.notes) notes.push_back({note});

  const std::string heading =
      findings.ranks == 0 ? "No job\n"
                          : concat("Job ", findings.job.empty() ? "with no name" : concat(std::quoted(findings.job)),
                                   ", key fingerprint ", findings.fingerprint, ": ", findings.ranksFound, " of ",
                                   findings.ranks, " ranks\n");
  return concat(heading, table(groups), table(slow), table(inClear), table(problems), table(notes), '\n',
                findings.sealed()           ? "Every rank is here, and was sealed.\n"
                : !findings.inClear.empty() ? "NOT SEALED: some traffic between nodes was left in clear.\n"
                                            : "NOT PROVEN: see the problems.\n");
}

Json withWho(Json entry, const Findings::Who& who) {
  entry["ranks"] = who.ranks;
  entry["other_processes"] = who.others;
  return entry;
}

std::string asJson(const Findings& findings) {
  Json groups = Json::array(), slow = Json::array(), inClear = Json::array(), problems = Json::array();
  for (const auto& [setup, group] : findings.groups) {
    groups.push_back(withWho({{"engine", setup.engine},
                              {"transport", setup.transport},
                              {"cipher", setup.cipher},
                              {"guard", setup.guard},
                              {"version", setup.version},
                              {"sent_bytes", group.sentBytes},
                              {"guarded_bytes", group.guardedBytes}},
                             group.who));
  }
  for (const Findings::SlowPeer& peer : findings.slowPeers) {
    slow.push_back(
        withWho({{"name", peer.name}, {"bytes_per_second", peer.bytesPerSecond}, {"seconds", peer.seconds}}, peer.who));
  }
  for (const auto& [what, who] : findings.inClear) inClear.push_back(withWho({{"what", what}}, who));
  for (const Findings::Problem& problem : findings.problems) {
    problems.push_back({{"kind", problem.kind},
                        {"file", problem.file.empty() ? Json() : Json(problem.file)},
                        {"detail", problem.detail}});
  }
  const Json json = {{"version", 1},
                     {"ok", findings.sealed()},
                     {"job", findings.job},
                     {"key_fingerprint", findings.fingerprint},
                     {"ranks", findings.ranks},
                     {"ranks_found", findings.ranksFound},
                     {"groups", groups},
                     {"median_bytes_per_second", findings.usualBytesPerSecond},
                     {"slow_peers", slow},
                     {"in_clear", inClear},
                     {"problems", problems},
                     {"notes", findings.notes}};
  return json.dump() + '\n';
}

}  // namespace

int reportOn(const std::vector<std::string>& paths, bool json) {
  const Findings findings = report::judge(filesIn(paths));
  writeAll(Descriptor(STDOUT_FILENO), asBytes(json ? asJson(findings) : asText(findings)), "standard output");
  return findings.sealed() ? 0 : 1;
}

}  // namespace hushring::cli
