// The files and libraries that the settings name. A job would meet a mistake in one only when it first communicates.
#pragma once

#include "nccl/job_environment.h"

namespace hushring::cli {

// Throws, naming the variable, unless each can be used. It reads no key and no pipe.
void checkNamedFiles();

// The settings that hold a path, made absolute, since a job may change its working directory. Symbolic links
// stay, since mounted secrets move.
std::vector<nccl::Assignment> absolutePathAssignments();

// Whether the path is a pipe, or one of this process's descriptors: not something that every rank could open and read.
bool readableOnlyOnce(const std::string& path);

}  // namespace hushring::cli
