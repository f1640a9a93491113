// Where a program in tests/bin finds the copy helper, in the build tree and in gpu-check's bundle.
#pragma once

#include <filesystem>

#include "kernels/helper/orders.h"

namespace hushring {

inline std::string helperProgram() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../../lib" / helper::kProgramName;
}

}  // namespace hushring
