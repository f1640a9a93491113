#include "base/stats.h"

#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>

#include "base/counters.h"
#include "base/file.h"
#include "base/guard_notes.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/own_stats.h"
#include "base/placement.h"
#include "base/prometheus.h"
#include "base/settings.h"
#include "base/thread.h"
#include "base/write_signals.h"

// The plugin, libhushring and the guard's core each hold a copy of this file, and a process has one stats file. They
// may be of different releases, so a new layout needs a new name. It begins as zeros.
struct HushringStats {
  using Sink = void (*)(void* text, const char* json);
  struct Source {
    void (*print)(Sink sink, void* text);
    const Source* next;
  };
  enum Summary { kNone, kOfGuard, kOfEngine };

  // No holder of either waits for the loader's lock, since a constructor may open a guarded socket.
  std::mutex writing;  // taken first, and held for as long as a file system takes
  std::mutex mutex;    // over the rest
  const Source* sources;
  pid_t process;  // the one that has called startStats; a forked child must not write its parent's file
  int64_t started;
  bool exited;
  Summary printed;
};
static_assert(sizeof(HushringStats) <= 256);

// The loader makes one object of a unique symbol, even among libraries that are loaded privately. Clang has no other
// way to define one.
asm(R"(
  .pushsection .bss
  .type hushring_private_stats2, %gnu_unique_object
  .size hushring_private_stats2, 256
  .balign 64
hushring_private_stats2:
  .zero 256
  .popsection)");
extern "C" [[gnu::visibility("default")]] HushringStats hushring_private_stats2;

namespace hushring {
namespace {

using Json = nlohmann::ordered_json;
using GuardNotes = decltype(&hushring_guard_note);

constexpr auto kPeriod = std::chrono::seconds(10);

HushringStats& shared = hushring_private_stats2;

// The pointer is under the shared mutex. The environment is read once, since the program's threads may change it later.
struct Started {
  pid_t process;
  std::string pattern, job;
  std::optional<Placement> placement;
  bool guarded, startsRanks, wantsSummary;
  // These two are under the lock for writing.
  size_t lastWarning = 0;  // its hash
  Json lastWritten;
};
Started* started;

GuardNotes findGuard() { return reinterpret_cast<GuardNotes>(dlsym(RTLD_DEFAULT, "hushring_guard_note")); }

void addNotes(Json& list, GuardNotes guard, GuardNote kind) {
  for (size_t i = 0; guard && guard(kind, i); ++i) list.push_back(printable(guard(kind, i)));
}

// Counters are summed. A label keeps its first value other than "none", but "device" always wins, so that any use of
// the GPU shows.
void merge(Json& total, const Json& part) {
  for (const auto& [name, value] : part["labels"].items()) {
    Json& known = total[name];
    if (known.is_null() || known == "none" || value == "device") known = value;
  }
  for (const auto& [name, value] : part["counters"].items()) {
    total[name] = total.value(name, uint64_t{0}) + value.get<uint64_t>();
  }
  for (const char* list : {"uncovered", "peers"})
    total[list].insert(total[list].end(), part[list].begin(), part[list].end());
  if (const Json& own = part["own_ranks"];
      !own.empty() && (total["ranks"].is_null() || part["ranks"] > total["ranks"])) {
    total["rank"] = own[0];
    total["ranks"] = part["ranks"];
    total["more_ranks"] = Json(own.begin() + 1, own.end());
  }
}

// All but the time.
Json collect(GuardNotes guard) {
  const std::optional<Placement>& placement = started->placement;
  Json total = {{"version", HUSHRING_VERSION},
                {"time", nullptr},
                {"started", shared.started},
                {"exited", shared.exited},
                {"host", printable(hostName())},
                {"pid", shared.process},
                {"job", nullptr},
                {"rank", placement ? Json(placement->rank) : Json()},
                {"ranks", placement ? Json(placement->ranks) : Json()},
                {"more_ranks", Json::array()},
                {"cipher", "none"},
                {"engine", "none"},
                {"transport", "none"},
                {"key_fingerprint", "none"},
                {"guard", !started->guarded ? "off"
                          : guard           ? guard(GuardNote::kScope, 0)
                                            : "absent"},
                {"covered", Json::array()},
                {"uncovered", Json::array()}};
  for (const char* name : kCounterNames) total[name] = 0;
  total["peers"] = Json::array();
  addNotes(total["covered"], guard, GuardNote::kCovered);
  addNotes(total["uncovered"], guard, GuardNote::kUncovered);
  for (const HushringStats::Source* source = shared.sources; source; source = source->next) {
    std::string text;
    source->print([](void* into, const char* json) { *static_cast<std::string*>(into) = json; }, &text);
    merge(total, Json::parse(text));
  }
  if (total["job"].is_null()) total["job"] = printable(started->job);
  if (total["cipher"] == "none" && !total["covered"].empty()) {
    total.update({{"cipher", cipherName(Cipher::kAes256Gcm)}, {"engine", "guard"}, {"transport", "tcp"}});
  }
  return total;
}

// A pipe or a terminal would get every version, one after another.
bool takesRewrites(const std::string& path) {
  std::error_code ignored;
  return !path.starts_with("/dev/std") && !path.starts_with("/dev/fd/") && !std::filesystem::is_other(path, ignored);
}

enum class Write { kAlways, kIfChanged };

void write(Write when) noexcept {
  if (shared.process != getpid()) return;
  const GuardNotes guard = findGuard();
  const std::lock_guard writing(shared.writing);
  std::unique_lock lock(shared.mutex);
  if (!started || started->pattern.empty()) return;
  Started& own = *started;
  // torchrun's agent outlives the ranks, and must not replace the file of one.
  if (own.startsRanks && own.pattern.find("%p") == std::string::npos) return;
  try {
    Json stats = collect(guard);
    lock.unlock();
    const std::string path = statsPath(own.pattern);
    if (when == Write::kIfChanged && (stats["exited"] == true || stats == own.lastWritten || !takesRewrites(path)))
      return;
    const Json unstamped = stats;
    stats["time"] = std::time(nullptr);
    replaceFile(path, path.ends_with(".prom") ? prometheusText(stats) : stats.dump(2) + '\n');
    own.lastWritten = unstamped;
  } catch (const std::exception& error) {
    if (const size_t hash = std::hash<std::string_view>()(error.what()); std::exchange(own.lastWarning, hash) != hash) {
      logWarning("HUSHRING_STATS_FILE: ", error.what());
    }
  }
}

[[noreturn]] void keepFileCurrent() {
  for (;; std::this_thread::sleep_for(kPeriod)) refreshStatsFile();
}

void atExit() {
  if (shared.process != getpid()) return;
  {
    const std::lock_guard lock(shared.mutex);
    shared.exited = true;
  }
  writeStatsFile();
}

void joinProcessStats() {
  // A fork does not wait for a file system, so the child gets new locks.
  const auto unlockInChild = [] {
    new (&shared.writing) std::mutex;
    new (&shared.mutex) std::mutex;
  };
  if (pthread_atfork(nullptr, nullptr, unlockInChild) != 0) throw std::bad_alloc();
  static const HushringStats::Source source{
      [](HushringStats::Sink sink, void* text) { sink(text, ownStats().dump().c_str()); }, shared.sources};
  shared.sources = &source;
  std::atexit(atExit);
}

}  // namespace

void startStats(const Settings& settings) {
  // A forked child leaks its parent's, which a writer may have been changing.
  auto fresh =
      std::make_unique<Started>(Started{getpid(), settings.statsFile, settings.job, ownPlacement(), settings.guard,
                                        startsRanks(), lowercase(environmentValue("HUSHRING_SUMMARY")) != "off"});
  const std::lock_guard lock(shared.mutex);
  if (started && started->process == getpid()) return;
  if (!started) joinProcessStats();
  started = fresh.release();
  if (shared.process == getpid()) return;
  shared.process = getpid();
  shared.started = std::time(nullptr);
  if (!started->pattern.empty()) startThread("hushring-stats", keepFileCurrent).detach();
}

void printSummary(bool evenIfUnplaced) noexcept {
  if (shared.process != getpid()) return;
  const GuardNotes guard = findGuard();
  const std::lock_guard lock(shared.mutex);
  if (!started || !started->wantsSummary || started->startsRanks || shared.printed == HushringStats::kOfEngine) return;
  try {
    const Json stats = collect(guard);
    const auto summary = stats["engine"] == "guard" ? HushringStats::kOfGuard : HushringStats::kOfEngine;
    if (stats.contains("error") || stats["engine"] == "none" || summary <= shared.printed) return;
    if (stats["rank"].is_null() ? !evenIfUnplaced : stats["rank"] != 0) return;
    shared.printed = summary;
    const auto text = [&](const char* name) { return stats[name].get<std::string>(); };
    const std::string line =
        concat("hushring: sealing this job: cipher ", text("cipher"), ", engine ", text("engine"), ", transport ",
               text("transport"), ", guard ", text("guard"), ", key fingerprint ", text("key_fingerprint"), '\n');
    const WriteSignalsDropped dropped;
    std::fputs(line.c_str(), stderr);
  } catch (const std::exception& error) {
    logWarning("cannot print the job's summary: ", error.what());
  }
}

void writeStatsFile() noexcept { write(Write::kAlways); }

void endStats() noexcept {
  if (shared.process != getpid()) return;
  std::unique_lock lock(shared.mutex);
  if (shared.exited) return;
  lock.unlock();
  atExit();
}

void refreshStatsFile() noexcept { write(Write::kIfChanged); }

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

}  // namespace hushring
