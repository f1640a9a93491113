#include "cli/report/findings.h"

#include <algorithm>
#include <iomanip>
#include <tuple>

#include "base/text.h"

namespace hushring::cli::report {
namespace {

using Job = std::vector<Process>;

// A killed process's file is up to ten seconds old, and clocks differ a little.
constexpr int64_t kSecondsOfSlack = 15;
// A peer is slow if sends to it waited so long in all, and went at this part of the median rate or less.
constexpr double kLeastSlowSeconds = 1, kSlowRate = 0.25;

void addRun(std::string& list, uint32_t first, uint32_t last) {
  list += concat(list.empty() ? "" : ", ", first) + (last > first ? concat('-', last) : "");
}

// A file that is given twice counts once.
Job readAll(const std::vector<std::string>& files, Findings& findings) {
  Job job;
  std::set<std::tuple<std::string, int64_t, int64_t, std::vector<uint32_t>>> seen;
  for (const std::string& file : files) {
    try {
      Process process = Process::read(file);
      if (seen.emplace(process.name, process.started, process.time, process.ownRanks).second) {
        job.push_back(std::move(process));
      }
    } catch (const std::exception& error) {
      findings.problems.push_back({"broken_file", printable(file), printable(error.what())});
    }
  }
  return job;
}

// The job is the one that most ranks name, and its run the last to end. Null if no process is a rank.
const Process* typicalRank(const Job& job) {
  const auto identity = [](const Process& process) {
    return std::tie(process.job, process.fingerprint, process.ranks);
  };
  std::map<decltype(identity(job[0])), size_t> votes;
  for (const Process& process : job) ++votes[identity(process)];
  const auto found = std::ranges::max_element(job, {}, [&](const Process& process) {
    return std::tuple(process.ranks > 0, process.fingerprint != "none", votes[identity(process)], process.time);
  });
  return found != job.end() && found->ranks > 0 ? &*found : nullptr;
}

// Why the process is not of the same job, or empty.
std::string difference(const Process& process, const Process& typical) {
  if (process.job != typical.job) return concat("its job is named ", std::quoted(process.job));
  // A process whose set-up failed may not have read its key.
  if (process.fingerprint != typical.fingerprint && process.fingerprint != "none") {
    return "its key's fingerprint is " + process.fingerprint;
  }
  if (process.ranks > 0 && process.ranks != typical.ranks) return concat("its job has ", process.ranks, " ranks");
  if (process.ranks > 0 && process.time + kSecondsOfSlack < typical.started) {
    return concat("it was last written ", typical.started - process.time, " s before this run began");
  }
  return {};
}

void dropOtherJobs(Job& job, Findings& findings) {
  const Process* const found = typicalRank(job);
  if (!found) {
    findings.problems.push_back({"missing_ranks", "", "no file names its rank, so whether all are here is unknown"});
    return;
  }
  const Process typical = *found;
  findings.job = typical.job;
  findings.fingerprint = typical.fingerprint;
  findings.ranks = typical.ranks;
  std::erase_if(job, [&](const Process& process) {
    const std::string why = difference(process, typical);
    if (!why.empty()) findings.problems.push_back({"other_job", process.file, "it is from another job: " + why});
    return !why.empty();
  });
}

// The peers show a process that is missing even where a stale file has taken its rank's place.
void findMissing(const Job& job, Findings& findings) {
  std::set<uint32_t> present;
  std::set<std::string_view> names;
  for (const Process& process : job) {
    present.insert(process.ownRanks.begin(), process.ownRanks.end());
    names.insert(process.name);
  }
  findings.ranksFound = present.size();
  present.insert(findings.ranks);
  std::string missing;
  uint32_t next = 0;
  for (const uint32_t rank : present) {
    if (rank > next) addRun(missing, next, rank - 1);
    next = rank + 1;
  }
  if (!missing.empty()) {
    const bool one = findings.ranks - findings.ranksFound == 1;
    findings.problems.push_back(
        {"missing_ranks", "", concat("there is no file of ", one ? "rank " : "ranks ", missing)});
  }
  for (const Process& process : job) {
    for (const Process::Peer& peer : process.peers) {
      if (!names.insert(peer.name).second) continue;
      findings.problems.push_back({"missing_peer", process.file, concat("there is no file of its peer ", peer.name)});
    }
  }
}

void tally(const Job& job, Findings& findings) {
  Findings::Who cutShort, unwatched, attacked;
  for (const Process& process : job) {
    auto& group = findings.groups[{process.engine, process.transport, process.cipher, process.guard, process.version}];
    group.who.add(process);
    group.sentBytes += process.sentBytes;
    group.guardedBytes += process.guardedBytes;
    for (const std::string& what : process.uncovered) findings.inClear[what].add(process);
    if (process.guard == "off") findings.inClear["whatever the guard covers, as it was off"].add(process);
    if (!process.error.empty())
      findings.problems.push_back({"failed", process.file, "set-up failed: " + process.error});
    if (process.error.empty() && process.engine == "none" && process.ranks > 0) {
      findings.problems.push_back({"failed", process.file, "it was last written before its rank began to seal"});
    }
    if (!process.exited) cutShort.add(process);
    if (process.guard == "absent" || process.guard == "nccl") unwatched.add(process);
    if (process.authFailures > 0) attacked.add(process);
  }
  const auto note = [&](const Findings::Who& who, const char* text) {
    if (!who.ranks.empty() || who.others > 0) findings.notes.push_back(concat(who.text(), ": ", text));
  };
  note(cutShort, "killed or still running, so up to ten seconds may be missing");
  note(unwatched, "not started by `hushring run`, so other libraries' sockets may have gone unseen");
  note(attacked, "refused bytes that failed authentication");
}

void findSlowPeers(const Job& job, Findings& findings) {
  struct Sends {
    double bytes = 0, seconds = 0;
    double rate() const { return bytes / std::max(seconds, 1e-3); }
  };
  std::map<std::string_view, Sends> toPeer;
  std::map<std::string_view, const Process*> named;
  for (const Process& process : job) {
    named[process.name] = &process;
    for (const Process::Peer& peer : process.peers) {
      if (peer.sentBytes == 0) continue;
      toPeer[peer.name].bytes += static_cast<double>(peer.sentBytes);
      toPeer[peer.name].seconds += peer.sendingSeconds;
    }
  }
  if (toPeer.empty()) return;
  std::vector<double> rates;
  rates.reserve(toPeer.size());
  for (const auto& [name, sends] : toPeer) rates.push_back(sends.rate());
  std::ranges::sort(rates);
  findings.usualBytesPerSecond = rates[rates.size() / 2];
  for (const auto& [name, sends] : toPeer) {
    if (sends.seconds < kLeastSlowSeconds || sends.rate() > kSlowRate * findings.usualBytesPerSecond) continue;
    findings.slowPeers.push_back({std::string(name), {}, sends.rate(), sends.seconds});
    if (named.contains(name)) findings.slowPeers.back().who.add(*named[name]);
  }
  std::ranges::stable_sort(findings.slowPeers, {}, &Findings::SlowPeer::bytesPerSecond);
}

}  // namespace

void Findings::Who::add(const Process& process) {
  ranks.insert(process.ownRanks.begin(), process.ownRanks.end());
  others += process.ownRanks.empty();
}

std::string Findings::Who::text() const {
  std::string list;
  for (auto first = ranks.begin(); first != ranks.end();) {
    auto last = std::adjacent_find(first, ranks.end(), [](uint32_t rank, uint32_t next) { return next != rank + 1; });
    if (last == ranks.end()) --last;
    addRun(list, *first, *last);
    first = ++last;
  }
  if (!list.empty()) list = (ranks.size() == 1 ? "rank " : "ranks ") + list;
  if (others == 0) return list;
  return concat(list, list.empty() ? "" : " and ", others, " other process", others == 1 ? "" : "es");
}

Findings judge(const std::vector<std::string>& files) {
  Findings findings;
  Job job = readAll(files, findings);
  dropOtherJobs(job, findings);
  findMissing(job, findings);
  tally(job, findings);
  findSlowPeers(job, findings);
  return findings;
}

}  // namespace hushring::cli::report
