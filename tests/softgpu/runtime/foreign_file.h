// What an opaque 64-byte handle of memory holds: the way to a file that another process has open.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "runtime/call.h"

namespace softgpu {

struct ForeignFile {
  static void name(int file, void* handle) {
    struct stat status = {};
    fstat(file, &status);
    const ForeignFile named{this_process(), file, status.st_ino, size_t(status.st_size)};
    memcpy(memset(handle, 0, CU_IPC_HANDLE_SIZE), &named, sizeof named);
  }
  static ForeignFile at(const void* handle) {
    ForeignFile named;
    memcpy(&named, handle, sizeof named);
    return named;
  }
  // As /proc numbers it, which getpid() need not.
  static int this_process() { return std::stoi(std::filesystem::read_symlink("/proc/self")); }

  int open() const {
    const int opened = ::open(format("/proc/%d/fd/%d", process, file).c_str(), O_RDWR | O_CLOEXEC);
    struct stat status = {};
    if (opened >= 0 && fstat(opened, &status) == 0 && status.st_ino == inode) return opened;
    if (opened >= 0) close(opened);
    throw Error{cudaErrorInvalidValue, "not a handle of a live allocation"};
  }

  int process, file;
  ino_t inode;
  size_t bytes;
};

}  // namespace softgpu
