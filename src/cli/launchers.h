// Programs that start a job's ranks elsewhere, where the variables of `hushring run` may not reach.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace hushring::cli {

// Throws, with the right form, if the command is such a launcher and has no `hushring run` inside it. It looks through
// wrappers such as `env`, `timeout` and `sh -c`. A launcher in a shell script gets a warning, as its line may not run.
void refuseLaunchers(const std::vector<std::string>& command);

// The executable file that a shell would start for this word.
std::optional<std::filesystem::path> findProgram(const std::string& word);
bool isScript(const std::filesystem::path& file);

}  // namespace hushring::cli
