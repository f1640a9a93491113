#include "kernels/pinned_staging.h"

#include <sys/mman.h>

#include <numeric>

#include "crypto/segment.h"
#include "kernels/gpu_direct.h"

namespace hushring {
namespace {

// Mapped with PROT_NONE, so that the range is not charged as memory even where overcommit is off.
Pages reserveAddresses() {
  const size_t bytes = roundUpToPages(PinnedStaging::kMaxStagingSlots * kStagingSlotBytes);
  void* const memory = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw Error(Error::kSystem, "cannot reserve addresses for staging: ", describeErrno());
  for (const int advice : {MADV_DONTFORK, MADV_DONTDUMP, MADV_HUGEPAGE}) madvise(memory, bytes, advice);
  return {static_cast<uint8_t*>(memory), {bytes}};
}

}  // namespace

// NCCL pairs a GPU with the nearest NIC, so the GPU's node is the NIC's too.
PinnedStaging::PinnedStaging(int device, size_t stagingSlots)
    : node_(NumaNode::ofDevice(pciPathOf(device))), reserved_(reserveAddresses()), first_(pin(0, stagingSlots)) {}

Bytes PinnedStaging::extend(size_t stagingSlots) {
  const std::lock_guard lock(mutex_);
  const size_t step = pageBytes() / std::gcd(pageBytes(), kStagingSlotBytes);
  const size_t firstSlot = divideRoundingUp(end(), step) * step;
  if (firstSlot + stagingSlots > kMaxStagingSlots) throw Error(Error::kSystem, "a GPU's staging cannot exceed 2 GiB");
  return pin(firstSlot, stagingSlots);
}

Bytes PinnedStaging::pin(size_t firstSlot, size_t stagingSlots) {
  const size_t offset = firstSlot * kStagingSlotBytes;
  const Bytes pages = bytesOf(reserved_).subspan(offset, roundUpToPages(stagingSlots * kStagingSlotBytes));
  const std::string what = concat("pinning ", pages.size(), " bytes");
  if (mprotect(pages.data(), pages.size(), PROT_READ | PROT_WRITE) != 0) {
    throw Error(Error::kSystem, what, ": ", describeErrno());
  }
  const NumaScope near(node_);
  checkCuda(cudaHostRegister(pages.data(), pages.size(), cudaHostRegisterMapped | cudaHostRegisterPortable),
            what.c_str());
  std::unique_ptr<uint8_t, CudaRelease<cudaHostUnregister>> part(pages.data());

  void* address = nullptr;
  checkCuda(cudaHostGetDevicePointer(&address, pages.data(), 0), "cudaHostGetDevicePointer");
  if (!onDevice_) onDevice_ = static_cast<uint8_t*>(address);
  if (address != onDevice_ + offset) throw Error(Error::kCuda, "the GPU does not map staging in one range");
  parts_.push_back(std::move(part));
  end_ = firstSlot + stagingSlots;
  return pages.first(stagingSlots * kStagingSlotBytes);
}

}  // namespace hushring
