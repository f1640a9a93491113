#include "base/counters.h"

#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "base/machine.h"

// The plugin and libhushring each hold a copy of this file, and a process with both has one stats file. The loader
// makes one object of an exported inline variable, even among libraries that are loaded privately. They may be of
// different releases, so a new layout needs a new name.
struct [[gnu::visibility("default")]] HushringStats {
  struct Source {
    size_t (*print)(char* json, size_t capacity) noexcept;
    const Source* next;
  };

  std::mutex mutex;
  const Source* sources = nullptr;
};
extern "C" {
[[gnu::visibility("default")]] inline constinit HushringStats hushring_private_stats;
}

namespace hushring {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMaxStatsBytes = 16 << 10;

constexpr const char* kNames[] = {
#define HUSHRING_NAME(enumerator, name) name,
    HUSHRING_COUNTERS(HUSHRING_NAME)
#undef HUSHRING_NAME
};

// A cache line each, since senders and receivers count from different threads.
struct alignas(64) PaddedCounter {
  std::atomic<uint64_t> value;
};
PaddedCounter counters[std::size(kNames)];

struct Report {
  std::mutex mutex;  // over the labels
  std::map<std::string, std::string> labels;
  std::string path;
  std::atomic<pid_t> owner = 0;  // a forked child must not write its parent's file
};

Report& report() {
  static auto* const instance = new Report;
  return *instance;
}

size_t printOwnStats(char* json, size_t capacity) noexcept {
  try {
    return statsJson().copy(json, capacity);
  } catch (const std::exception&) {
    return 0;  // empty text fails to parse, so the caller warns
  }
}

// Merges one library's stats into the total. Counters are summed. A label keeps its first value other than "none", but
// "device" always wins, so that any use of the GPU shows.
void addStats(Json& total, const Json& part) {
  for (const auto& [name, value] : part.items()) {
    Json& known = total[name];
    if (known.is_number()) {
      known = known.get<uint64_t>() + value.get<uint64_t>();
    } else if (known.is_null() || known == "none" || value == "device") {
      known = value;
    }
  }
}

}  // namespace

void count(Counter counter, uint64_t amount) noexcept {
  counters[static_cast<size_t>(counter)].value.fetch_add(amount, std::memory_order_relaxed);
}

uint64_t counted(Counter counter) noexcept { return counters[static_cast<size_t>(counter)].value; }

void setStatsLabel(std::string_view name, std::string_view value) {
  const std::lock_guard lock(report().mutex);
  report().labels[std::string(name)] = printable(value);
}

std::string statsJson() {
  const std::lock_guard lock(report().mutex);
  Json json = report().labels;
  for (size_t i = 0; i < std::size(kNames); ++i) json[kNames[i]] = counters[i].value.load();
  return json.dump(2) + '\n';
}

std::string statsPath(std::string_view pattern) {
  std::string path;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view code = pattern.substr(i, 2);
    if (code == "%h" || code == "%p" || code == "%%") {
      path += code == "%h" ? hostName() : code == "%p" ? std::to_string(getpid()) : "%";
      ++i;
    } else {
      path += pattern[i];
    }
  }
  return path;
}

void setStatsFile(std::string_view pattern) {
  const std::lock_guard lock(hushring_private_stats.mutex);
  report().path = statsPath(pattern);
  if (report().owner.exchange(getpid()) != 0) return;
  static const HushringStats::Source source{printOwnStats, hushring_private_stats.sources};
  hushring_private_stats.sources = &source;
  std::atexit(writeStatsFile);
}

void writeStatsFile() noexcept {
  try {
    if (report().owner != getpid()) return;
    const std::lock_guard lock(hushring_private_stats.mutex);
    if (report().path.empty()) return;
    Json total;
    std::string text(kMaxStatsBytes, '\0');
    for (const HushringStats::Source* source = hushring_private_stats.sources; source; source = source->next) {
      addStats(total, Json::parse(std::string_view(text.data(), source->print(text.data(), text.size()))));
    }
    replaceFile(report().path, total.dump(2) + '\n');
  } catch (const std::exception& error) {
    logWarning("HUSHRING_STATS_FILE: ", error.what());
  }
}

}  // namespace hushring
