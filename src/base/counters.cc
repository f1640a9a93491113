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

namespace hushring {
namespace {

constexpr const char* kNames[] = {
#define HUSHRING_NAME(enumerator, name) name,
    HUSHRING_COUNTERS(HUSHRING_NAME)
#undef HUSHRING_NAME
};

// A cache line each, since senders and receivers count from different threads.
struct alignas(64) Cell {
  std::atomic<uint64_t> value;
};
Cell cells[std::size(kNames)];

struct Report {
  std::recursive_mutex mutex;
  std::map<std::string, std::string> labels;
  std::string path;
  std::atomic<pid_t> owner = 0;  // a forked child must not write its parent's file
};

Report& report() {
  static auto* const instance = new Report;
  return *instance;
}

std::string expand(std::string_view pattern) {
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

}  // namespace

void count(Counter counter, uint64_t amount) noexcept {
  cells[static_cast<size_t>(counter)].value.fetch_add(amount, std::memory_order_relaxed);
}

uint64_t counted(Counter counter) noexcept { return cells[static_cast<size_t>(counter)].value; }

void setStatsLabel(std::string_view name, std::string_view value) {
  const std::lock_guard lock(report().mutex);
  report().labels[std::string(name)] = printable(value);
}

std::string statsJson() {
  const std::lock_guard lock(report().mutex);
  nlohmann::ordered_json json = report().labels;
  for (size_t i = 0; i < std::size(kNames); ++i) json[kNames[i]] = cells[i].value.load();
  return json.dump(2) + '\n';
}

void setStatsFile(std::string_view pattern) {
  const std::lock_guard lock(report().mutex);
  report().path = expand(pattern);
  if (report().owner.exchange(getpid()) == 0) std::atexit(writeStatsFile);
}

void writeStatsFile() noexcept {
  try {
    if (report().owner != getpid()) return;
    const std::lock_guard lock(report().mutex);
    if (!report().path.empty()) replaceFile(report().path, statsJson());
  } catch (const std::exception& error) {
    logWarning("HUSHRING_STATS_FILE: ", error.what());
  }
}

}  // namespace hushring
