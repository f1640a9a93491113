#include "mpi/parameter_files.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/settings.h"
#include "base/text.h"

namespace hushring::mpi {
namespace {

namespace fs = std::filesystem;

struct File {
  fs::path path;
  bool ofSite = false;
};
using Files = std::vector<File>;  // the first that sets a name wins

void addBelow(Files& files, const char* folderVariable, const char* name, bool ofSite = false) {
  if (const fs::path folder = environmentValue(folderVariable); !folder.empty())
    files.push_back({folder / name, ofSite});
}

fs::path siteFolderOfOpenMpi() {
  if (const fs::path folder = environmentValue("OPAL_SYSCONFDIR"); !folder.empty()) return folder;
  if (const fs::path prefix = environmentValue("OPAL_PREFIX"); !prefix.empty()) return prefix / "etc";
  for (const fs::path folder : split(environmentValue("PATH"), ':')) {
    std::error_code missing;
    const fs::path prefix = fs::canonical(folder / "ompi_info", missing).parent_path().parent_path();
    if (!missing && prefix != "/usr") return prefix / "etc";
    if (!missing) break;
  }
  return "/etc/openmpi";
}

Files filesOfOpenMpi() {
  Files files;
  const auto addListed = [&](const char* variable) {
    std::string list(environmentValue(variable));
    std::ranges::replace(list, ':', ',');
    for (const std::string_view path : split(list, ',')) files.push_back({path});
    return !list.empty();
  };
  addListed("OMPI_MCA_mca_base_envar_file_prefix");  // mpirun --tune
  addListed("OMPI_MCA_mca_base_param_file_prefix");  // mpirun -am
  if (addListed("OMPI_MCA_mca_base_param_files") || addListed("OMPI_MCA_mca_param_files")) return files;
  addBelow(files, "HOME", ".openmpi/mca-params.conf");
  files.push_back({siteFolderOfOpenMpi() / "openmpi-mca-params.conf", true});
  return files;
}

Files filesOfUcx() {
  Files files = {{"ucx.conf"}};
  addBelow(files, "UCX_CONFIG_DIR", "ucx.conf");
  addBelow(files, "HOME", "ucx.conf");
  files.push_back({"/etc/ucx/ucx.conf", true});
  return files;
}

// A line is `NAME = VALUE`, or in a file for --tune any number of `--mca NAME VALUE`. The last one counts.
std::optional<std::string> valueIn(const fs::path& file, std::string_view name) {
  std::optional<std::string> value;
  if (std::error_code ignored; !fs::is_regular_file(file, ignored)) return value;
  std::ifstream lines(file);
  for (std::string line; std::getline(lines, line);) {
    line.resize(std::min(line.find('#'), line.size()));
    std::erase_if(line, [](char c) { return c == '"' || c == '\''; });
    std::ranges::replace(line, '\t', ' ');
    const std::string_view text = line;
    if (const size_t equals = text.find('='); equals != text.npos && trim(text.substr(0, equals)) == name) {
      value = trim(text.substr(equals + 1));
    }
    const std::vector<std::string_view> words = split(text, ' ');
    for (size_t i = 0; i + 2 < words.size(); ++i) {
      if ((words[i] == "--mca" || words[i] == "-mca") && words[i + 1] == name) value = words[i + 2];
    }
  }
  return value;
}

}  // namespace

std::optional<FileSetting> settingInFiles(std::string_view variable) {
  constexpr std::string_view kMca = "OMPI_MCA_";
  const bool mca = variable.starts_with(kMca);
  if (!mca && !variable.starts_with("UCX_")) return std::nullopt;
  for (const File& file : mca ? filesOfOpenMpi() : filesOfUcx()) {
    if (const std::optional<std::string> value = valueIn(file.path, variable.substr(mca ? kMca.size() : 0))) {
      return FileSetting{*value, file.path, file.ofSite};
    }
  }
  return std::nullopt;
}

}  // namespace hushring::mpi
