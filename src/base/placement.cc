#include "base/placement.h"

#include <algorithm>
#include <filesystem>

#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"

namespace hushring {

bool startsRanks() {
  constexpr size_t kWordsUpToProgram = 4;  // as in: python -u -m torch.distributed.run
  constexpr std::array<std::string_view, 5> kAgents = {"torchrun", "torch.distributed.run", "torch.distributed.launch",
                                                       "accelerate", "deepspeed.launcher.launch"};
  if (!environmentValue("TORCHELASTIC_RESTART_COUNT").empty()) return false;  // a forked worker has the agent's words
  const std::string line = readSystemFile("/proc/self/cmdline").value_or("");
  std::vector<std::string_view> words = split(line, '\0');
  words.resize(std::min(words.size(), kWordsUpToProgram));
  const auto program = std::find_if(words.begin() + !words.empty(), words.end(),
                                    [](std::string_view word) { return !word.starts_with('-'); });
  return program != words.end() && std::ranges::count(kAgents, std::filesystem::path(*program).filename().native()) > 0;
}

std::optional<Placement> ownPlacement() {
  if (startsRanks()) return std::nullopt;
  for (const RankVariables& names : kRankVariables) {
    const auto rank = parseCount(environmentValue(names.rank)), ranks = parseCount(environmentValue(names.ranks));
    if (rank && ranks && *rank < *ranks && *ranks <= INT32_MAX) {
      return Placement{static_cast<uint32_t>(*rank), static_cast<uint32_t>(*ranks)};
    }
  }
  return std::nullopt;
}

}  // namespace hushring
