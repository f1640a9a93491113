// The files from which Open MPI and UCX take what the environment does not say. They are read only to keep a narrower
// choice: our variables outrank them, so a file that is missed here lets nothing out in clear.
#pragma once

#include <optional>
#include <string>

namespace hushring::mpi {

struct FileSetting {
  std::string value, file;
  bool ofSite;  // the file came with the installation
};

// For a variable such as OMPI_MCA_btl or UCX_TLS. Nothing if no file sets it.
std::optional<FileSetting> settingInFiles(std::string_view variable);

}  // namespace hushring::mpi
