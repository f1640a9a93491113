#include "net/transport/nccl_configuration.h"

#include <pwd.h>
#include <unistd.h>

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

}  // namespace hushring
