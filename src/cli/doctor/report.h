// What `hushring doctor` has found, and its two printed forms.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace hushring::cli {

// A failure means that a job under `hushring run` would fail or send in clear.
enum class Health { kOk, kNote, kWarning, kFailure };

class Report {
 public:
  // Runs one check. What it throws becomes a failure and what it logs a warning, both with this fix.
  void examine(const char* check, const char* fix, const std::function<void()>& body);
  // From within a check.
  void add(Health health, const std::string& detail, const std::string& fix = "");

  bool healthy() const;
  std::string text() const;
  std::string json() const;

 private:
  struct Finding {
    std::string check;
    Health health;
    std::string detail, fix;
  };

  std::vector<Finding> findings_;
  const char* check_ = "";
};

}  // namespace hushring::cli
