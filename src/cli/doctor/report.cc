#include "cli/doctor/report.h"

#include <algorithm>
#include <cstdio>
#include <iomanip>
#include <mutex>

#include "base/log.h"

namespace hushring::cli {
namespace {

const char* nameOf(Health health) {
  constexpr const char* kNames[] = {"ok", "note", "warning", "failure"};
  return kNames[static_cast<int>(health)];
}

std::mutex warningsMutex;
std::vector<std::string> warnings;

void keepWarnings(LogLevel level, const char* message) noexcept {
  const std::lock_guard lock(warningsMutex);
  if (level == LogLevel::kWarning) {
    warnings.emplace_back(message);
  } else {
    std::fprintf(stderr, "hushring: %s\n", message);
  }
}

}  // namespace

void Report::examine(const char* check, const char* fix, const std::function<void()>& body) {
  check_ = check;
  setLogSink(keepWarnings);
  try {
    body();
  } catch (const std::exception& error) {
    add(Health::kFailure, error.what(), fix);
  }
  const std::lock_guard lock(warningsMutex);
  for (const std::string& warning : warnings) add(Health::kWarning, warning, fix);
  warnings.clear();
}

void Report::add(Health health, const std::string& detail, const std::string& fix) {
  const auto same = [&](const Finding& known) { return known.detail == printable(detail); };
  if (std::ranges::none_of(findings_, same)) findings_.push_back({check_, health, printable(detail), printable(fix)});
}

bool Report::healthy() const { return std::ranges::count(findings_, Health::kFailure, &Finding::health) == 0; }

std::string Report::text() const {
  std::string text;
  for (const Finding& each : findings_) {
    text += concat(std::left, std::setw(9), nameOf(each.health), std::setw(10), each.check, each.detail, '\n');
    if (!each.fix.empty()) text += concat(std::setw(19), "", "fix: ", each.fix, '\n');
  }
  return text + (healthy() ? "\nNothing here keeps a job under `hushring run` from running encrypted.\n"
                           : "\nA job under `hushring run` would fail or send in clear: see each failure.\n");
}

// The texts are printable ASCII, which std::quoted escapes as JSON does.
std::string Report::json() const {
  std::string list;
  for (const Finding& each : findings_) {
    list += concat(list.empty() ? "" : ",", "\n  {\"check\": ", std::quoted(each.check),
                   ", \"status\": ", std::quoted(nameOf(each.health)), ", \"detail\": ", std::quoted(each.detail),
                   ", \"fix\": ", each.fix.empty() ? "null" : concat(std::quoted(each.fix)), '}');
  }
  return concat(R"({"version": 1, "ok": )", std::boolalpha, healthy(), R"(, "findings": [)", list, "\n]}\n");
}

}  // namespace hushring::cli
