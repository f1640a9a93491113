#include "base/placement.h"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"

namespace hushring {

namespace {

namespace fs = std::filesystem;

// The words of a process's command line or first environment.
std::vector<std::string> wordsOf(const fs::path& file) {
  std::vector<std::string> words;
  std::ifstream stream(file);
  for (std::string word; std::getline(stream, word, '\0');) words.push_back(word);
  return words;
}

bool runsAgent(const fs::path& process) {
  constexpr std::array<std::string_view, 5> kAgents = {"torchrun", "torch.distributed.run", "torch.distributed.launch",
                                                       "accelerate", "deepspeed.launcher.launch"};
  const std::vector<std::string> words = wordsOf(process / "cmdline");
  // The first word is the interpreter, as in: python -u -m torch.distributed.run
  const auto program = std::find_if(words.begin() + !words.empty(), words.end(),
                                    [](const std::string& word) { return !word.starts_with('-'); });
  return program != words.end() && std::ranges::count(kAgents, fs::path(*program).filename().native()) > 0;
}

// A rank's child, such as a writer of checkpoints, inherits the rank's variables. A shell in between has no guard.
bool parentHasRank(const char* variable) {
  const fs::path parent = concat("/proc/", getppid());
  if (runsAgent(parent)) return false;
  if (!std::ranges::count(wordsOf(parent / "environ"), concat(variable, '=', environmentValue(variable)))) return false;
  std::error_code failure;
  for (fs::directory_iterator task(parent / "task", failure), end; !failure && task != end; task.increment(failure)) {
    if (readSystemFile(task->path() / "comm") == "hushring-guard") return true;
  }
  return false;
}

}  // namespace

// A worker that the agent has forked has the same command line.
bool startsRanks() { return environmentValue("TORCHELASTIC_RESTART_COUNT").empty() && runsAgent("/proc/self"); }

std::optional<Placement> ownPlacement() {
  if (startsRanks()) return std::nullopt;
  for (const RankVariables& names : kRankVariables) {
    const auto rank = parseCount(environmentValue(names.rank)), ranks = parseCount(environmentValue(names.ranks));
    if (rank && ranks && *rank < *ranks && *ranks <= INT32_MAX) {
      if (parentHasRank(names.rank)) break;
      return Placement{static_cast<uint32_t>(*rank), static_cast<uint32_t>(*ranks)};
    }
  }
  return std::nullopt;
}

}  // namespace hushring
