#include "coll/group/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <filesystem>

#include "base/children.h"
#include "base/error.h"
#include "crypto/primitives.h"

namespace hushring {
namespace {

std::string nameOf(const SharedSegment::Locator& locator) { return "hushring-" + hex(locator.name); }

std::string linkTarget(const std::string& path) {
  std::error_code absent;
  return std::filesystem::read_symlink(path, absent);
}

}  // namespace

SharedSegment::SharedSegment() {
  fillRandom(locator_.name);
  file_ = keptFromChildren([&] { return memfd_create(nameOf(locator_).c_str(), MFD_CLOEXEC); });
  if (!file_ || fchmod(file_.get(), 0600) != 0) {
    throw Error(Error::kSystem, "cannot create shared memory: ", describeErrno());
  }
  locator_.process = getpid();
  locator_.descriptor = file_.get();
  const std::string domain =
      concat(readSystemFile("/proc/sys/kernel/random/boot_id").value_or(hex(locator_.name)),
             linkTarget("/proc/self/ns/pid"), linkTarget("/proc/self/ns/user"), geteuid(), ' ', getegid());
  Reader(sha256({asBytes(domain)})).bytes(locator_.domain);
}

SharedSegment::SharedSegment(const Locator& locator) : locator_(locator) {
  // The locator came over the network, so nothing is opened until it is known to be a segment, and the right one.
  const auto isSegment = [&](const std::string& path) {
    return linkTarget(path) == concat("/memfd:", nameOf(locator), " (deleted)");
  };
  const std::string path = concat("/proc/", locator.process, "/fd/", locator.descriptor);
  if (isSegment(path)) {
    file_ = keptFromChildren([&] { return open(path.c_str(), O_RDWR | O_CLOEXEC); });
    if (!file_ && (errno == EMFILE || errno == ENFILE)) {
      throw Error(Error::kSystem, "cannot open shared memory: ", describeErrno());
    }
  }
  if (!file_ || !isSegment(concat("/proc/self/fd/", file_.get()))) {
    throw Error(Error::kRemote, "cannot open the shared memory of process ", locator.process,
                ": it has ended, or hides its descriptors. Ranks with different HUSHRING_HOSTID use the network");
  }
}

void SharedSegment::resize(size_t bytes) {
  // Check the limit first, since the kernel enforces it with a signal that ends the process.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    throw Error(Error::kSystem, "shared memory needs a sparse file of ", bytes, " bytes, which is over `ulimit -f`");
  }
  if (ftruncate(file_.get(), static_cast<off_t>(bytes)) != 0) {
    throw Error(Error::kSystem, "cannot size shared memory: ", describeErrno());
  }
}

std::shared_ptr<uint8_t> SharedSegment::map(size_t offset, size_t bytes) const {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_.get(), static_cast<off_t>(offset));
  if (memory == MAP_FAILED) throw Error(Error::kSystem, "cannot map shared memory: ", describeErrno());
  madvise(memory, bytes, MADV_DONTFORK);
  return {static_cast<uint8_t*>(memory), [bytes](uint8_t* mapped) { munmap(mapped, bytes); }};
}

}  // namespace hushring
