#include "net/transport/nccl_configuration.h"

#include <pwd.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "base/text.h"

namespace hushring {
namespace {

std::map<std::string, std::string> variablesIn(const std::string& path) {
  return parseNcclConfiguration(concat(std::ifstream(path).rdbuf()));
}

// NCCL takes HOME from 2.30 on, and the user's entry before that.
std::string homeFolder() {
  if (const char* const home = std::getenv("HOME")) return home;
  passwd entry{}, *found = nullptr;
  std::array<char, 4096> text{};
  getpwuid_r(getuid(), &entry, text.data(), text.size(), &found);
  return found ? found->pw_dir : "";
}

}  // namespace

std::map<std::string, std::string> parseNcclConfiguration(std::string_view text) {
  std::map<std::string, std::string> variables;
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with('\r')) line.pop_back();
    const size_t equals = line.find('=');
    if (equals == std::string::npos || line.starts_with('#')) continue;
    variables.emplace(line.substr(0, equals), line.substr(equals + 1));
  }
  return variables;
}

std::map<std::string, std::string> ncclConfiguration() {
  std::map<std::string, std::string> variables;
  if (const char* const named = std::getenv("NCCL_CONF_FILE"); named && *named) {
    variables = variablesIn(named);
  } else if (const std::string home = homeFolder(); !home.empty()) {
    variables = variablesIn(concat(home, "/.nccl.conf"));
  }
  variables.merge(variablesIn("/etc/nccl.conf"));
  return variables;
}

std::string ncclSetting(const char* name) {
  const char* const value = std::getenv(name);
  return value ? value : ncclConfiguration()[name];
}

std::optional<long long> ncclNumber(const char* name) {
  const std::string text = ncclSetting(name);
  char* end = nullptr;
  errno = 0;
  const long long number = std::strtoll(text.c_str(), &end, 0);
  return errno == 0 && end != text.c_str() ? std::optional(number) : std::nullopt;
}

bool socketsWanted() {
  if (lowercase(ncclSetting("NCCL_NET")) == "socket") return true;
  const char* const ours = std::getenv(kOwnIbDisable);
  return ncclNumber("NCCL_IB_DISABLE").value_or(0) != 0 && !(ours && std::string_view(ours) == "1");
}

}  // namespace hushring
