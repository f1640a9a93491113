#include "cli/launchers.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <span>

#include "base/error.h"
#include "base/log.h"
#include "base/settings.h"

namespace hushring::cli {
namespace {

namespace fs = std::filesystem;

using Words = std::span<const std::string>;

struct Launcher {
  std::string_view names;
  const char* form;          // what follows its name in the right form
  bool onlyForRanks = true;  // a script may call the others for anything
};

constexpr Launcher kLaunchers[] = {
    {"srun jsrun lrun aprun ibrun blaunch pbsdsh charmrun", "[OPTION...] hushring run -- PROGRAM"},
    {"mpirun mpiexec mpirun_rsh orterun prterun prun oshrun shmemrun",
     "[OPTION...] env HUSHRING_KEY_FILE=FILE hushring run -- PROGRAM"},
    {"sbatch qsub bsub", "SCRIPT, with `hushring run --` before the program in that script"},
    {"ssh pdsh clush flux docker podman apptainer singularity enroot kubectl sudo",
     "... env HUSHRING_KEY_FILE=FILE hushring run -- PROGRAM", false},
};
constexpr std::string_view kShells = "sh bash dash zsh ksh";
// These run the command that follows their own options.
constexpr std::string_view kWrappers =
    "env time timeout nohup nice ionice chrt numactl taskset stdbuf setsid exec command salloc nsys do then else";
constexpr size_t kLongestScript = 1 << 20;

// Distributions add the implementation's name, as in mpirun.openmpi and mpiexec.hydra.
bool isAmong(const std::string& word, std::string_view names) {
  const std::string file = fs::path(word).filename();
  return std::ranges::any_of(split(names, ' '), [&](std::string_view name) {
    return file == name || (name.starts_with("mpi") && file.starts_with(concat(name, '.')) && !file.ends_with(".py"));
  });
}

// The simple commands in a shell's text, roughly: quotes are dropped, and protect nothing.
std::vector<std::vector<std::string>> commandsIn(std::string text) {
  for (size_t at = 0; (at = text.find("\\\n", at)) != std::string::npos;) text.replace(at, 2, " ");
  std::erase_if(text, [](char c) { return c == '"' || c == '\''; });
  std::ranges::replace(text, '\t', ' ');
  std::vector<std::vector<std::string>> commands;
  for (const std::string_view whole : split(text, '\n')) {
    std::string line(whole.starts_with('#') ? "" : whole.substr(0, whole.find(" #")));
    std::ranges::replace_if(line, [](char c) { return c == '&' || c == '|'; }, ';');
    for (const std::string_view command : split(line, ';')) {
      const std::vector<std::string_view> words = split(command, ' ');
      commands.emplace_back(words.begin(), words.end());
    }
  }
  return commands;
}

std::string startOf(const fs::path& file, size_t bytes) {
  std::string text(bytes, '\0');
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return {};
  text.resize(std::ifstream(file).read(text.data(), text.size()).gcount());
  return text;
}

bool isShellScript(const fs::path& file) {
  const std::string start = startOf(file, 128);
  const auto isShell = [](std::string_view word) { return isAmong(std::string(word), kShells); };
  return isScript(file) &&
         std::ranges::any_of(split(std::string_view(start).substr(0, start.find('\n')), ' '), isShell);
}

bool runsHushring(Words words) {
  std::string line;
  for (const std::string& word : words) line += word + ' ';
  return line.find("hushring run ") != std::string::npos;
}

void examine(Words words, const std::string& script);

void examineText(const std::string& text, const std::string& script) {
  for (const std::vector<std::string>& command : commandsIn(text)) examine(command, script);
}

void examineScript(const fs::path& file, const std::string& outer) {
  if (outer.empty()) examineText(startOf(file, kLongestScript), file);
}

void examineShell(Words arguments, const std::string& script) {
  bool inlineText = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& word = arguments[i];
    if (word.starts_with("--")) {
      i += word == "--rcfile" || word == "--init-file";
    } else if (word.starts_with('-') || word.starts_with('+')) {
      inlineText |= word.find('c') != std::string::npos;
      i += std::ranges::count(word, 'o') + std::ranges::count(word, 'O');  // each has a value, as in -euo pipefail
    } else {
      return inlineText ? examineText(word, script) : examineScript(word, script);
    }
  }
}

// `script` is the file that the words are from, if any.
void examine(Words words, const std::string& script) {
  for (bool wrapped = false; !words.empty(); words = words.subspan(1)) {
    const std::string& word = words.front();
    if (word.find('=') != std::string::npos) continue;
    for (const Launcher& launcher : kLaunchers) {
      if (!isAmong(word, launcher.names)) continue;
      if (runsHushring(words)) return;
      const std::string name = printable(fs::path(word).filename().string());
      const std::string advice = concat(
          name, " may start ranks without Hushring, which would send in clear. Put the command inside it: ", name, ' ',
          launcher.form);
      if (script.empty()) throw Error(Error::kUsage, advice);
      if (launcher.onlyForRanks) logWarning("in ", printable(script), ", ", advice);
      return;
    }
    if (isAmong(word, kShells)) return examineShell(words.subspan(1), script);
    if (isAmong(word, kWrappers)) {
      wrapped = true;
    } else if (const std::optional<fs::path> program = findProgram(word); program || !wrapped) {
      if (program && isShellScript(*program) && word.find('/') != std::string::npos) examineScript(*program, script);
      return;
    }
  }
}

}  // namespace

void refuseLaunchers(const std::vector<std::string>& command) { examine(command, ""); }

std::optional<fs::path> findProgram(const std::string& word) {
  const auto runs = [](const fs::path& file) {
    std::error_code ignored;
    return fs::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
  };
  if (word.find('/') != std::string::npos) return runs(word) ? std::optional<fs::path>(word) : std::nullopt;
  for (const std::string_view folder : split(environmentValue("PATH"), ':')) {
    if (fs::path file = fs::path(folder) / word; runs(file)) return file;
  }
  return std::nullopt;
}

bool isScript(const fs::path& file) { return startOf(file, 2) == "#!"; }

}  // namespace hushring::cli
