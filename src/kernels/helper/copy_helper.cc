#include "kernels/helper/copy_helper.h"

#include <unistd.h>

#include <algorithm>
#include <vector>

#include "base/log.h"
#include "kernels/driver_calls.h"

namespace hushring::helper {
namespace {

constexpr uint64_t kLargestPageBytes = 64 << 10, kAllocationAlignment = 256;

uint64_t roundedUp(uint64_t value, uint64_t unit) { return (value + unit - 1) / unit * unit; }

// Whether the pages that an allocation touches hold [begin, end).
bool pagesHold(uint64_t base, uint64_t bytes, uint64_t page, uint64_t begin, uint64_t end) {
  return base / page * page <= begin && end <= roundedUp(base + bytes, page);
}

}  // namespace

struct CopyHelper::Driver {
  Driver() {
    int ordinal = 0;
    checkCuda(cudaGetDevice(&ordinal), "cudaGetDevice");
    HUSHRING_DRIVER_CALL(getDevice, cuDeviceGet);
    HUSHRING_DRIVER_CALL(getUuid, cuDeviceGetUuid);
    CUdevice device = 0;
    getDevice(&device, ordinal);
    getUuid(&uuid, device);
  }

  CUuuid uuid{};
  HUSHRING_DRIVER_CALL(getRange, cuMemGetAddressRange);
  HUSHRING_DRIVER_CALL(getAttribute, cuPointerGetAttribute);
  HUSHRING_DRIVER_CALL(retain, cuMemRetainAllocationHandle);
  HUSHRING_DRIVER_CALL(release, cuMemRelease);
  HUSHRING_DRIVER_CALL(exportHandle, cuMemExportToShareableHandle);
  HUSHRING_DRIVER_CALL(getIpcHandle, cuIpcGetMemHandle);
};

CopyHelper::CopyHelper(const std::string& program, std::chrono::milliseconds timeout)
    : driver_(std::make_unique<Driver>()),
      process_(program, {reinterpret_cast<const uint8_t*>(&driver_->uuid), sizeof(CUuuid)}, timeout) {}

CopyHelper::~CopyHelper() = default;

// NCCL rounds a program's buffer out to whole pages. cudaMalloc's allocations share pages, so the range may begin in a
// neighbour or in no allocation, and any allocation that fills it but for such a rounding may be the buffer's.
CopyHelper::Attachment CopyHelper::attach(const void* data, size_t bytes) {
  const auto begin = reinterpret_cast<uint64_t>(data), end = begin + bytes;
  const RelaxedCaptureGuard relaxed;
  std::vector<Attachment> candidates;
  for (uint64_t at = begin; at < std::min(end, begin + kLargestPageBytes);) {
    CUdeviceptr base = at;
    size_t size = 1;
    if (driver_->getRange.attempt(&base, &size, at)) {
      if (base <= begin && end <= base + size) return attachAllocation(base, size);
      if (pagesHold(base, size, kLargestPageBytes, begin, end)) candidates.push_back(attachAllocation(base, size));
    }
    at = roundedUp(std::max<uint64_t>(base + size, at + 1), kAllocationAlignment);
  }
  if (candidates.empty()) throw Error(Error::kUsage, "the memory spans several allocations, or lies in none");
  return std::make_shared<std::vector<Attachment>>(std::move(candidates));
}

CopyHelper::Attachment CopyHelper::attachAllocation(uint64_t base, size_t size) {
  // An address may be reused while an attachment of what was there is still held, and an id never is.
  unsigned long long id = 0;
  if (!driver_->getAttribute.attempt(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, base)) id = 0;
  const std::lock_guard attaching(attaching_);
  std::unique_lock lock(mutex_);
  if (const auto known = mappings_.find(base); known != mappings_.end() && id != 0 && known->second.id == id) {
    if (Attachment held = known->second.attachment.lock()) return held;
  }
  lock.unlock();

  const uint64_t address = exportToHelper(base, size);
  Attachment attachment(this, [this, base, address](const void*) { detach(base, address); });
  const std::lock_guard noting(mutex_);
  auto stale = mappings_.lower_bound(base);
  if (stale != mappings_.begin() && std::prev(stale)->first + std::prev(stale)->second.bytes > base) --stale;
  mappings_.erase(stale, mappings_.lower_bound(base + size));
  mappings_[base] = {size, id, address, attachment};
  return attachment;
}

// NCCL's buffers are cuMem memory, unless NCCL_CUMEM_ENABLE=0. With NVLink between nodes they have only fabric handles.
uint64_t CopyHelper::exportToHelper(uint64_t base, size_t bytes) {
  Order order{.kind = Order::kAttachIpc, .bytes = bytes};
  CUmemGenericAllocationHandle allocation = 0;
  if (!driver_->retain.attempt(&allocation, reinterpret_cast<void*>(base))) {
    driver_->getIpcHandle(reinterpret_cast<CUipcMemHandle*>(order.handle.data()), base);
    return process_.ask(order);
  }
  int number = -1;
  const bool asFile = driver_->exportHandle.attempt(&number, allocation, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  const Descriptor file(asFile ? number : -1);
  const bool exported = asFile || driver_->exportHandle.attempt(order.handle.data(), allocation,
                                                                CUmemAllocationHandleType(kFabricHandleType), 0);
  driver_->release(allocation);
  if (!exported) throw Error(Error::kUsage, "the memory was created without a shareable handle");
  order.kind = asFile ? Order::kAttachDescriptor : Order::kAttachFabric;
  return process_.ask(order, file.get());
}

void CopyHelper::detach(uint64_t base, uint64_t address) noexcept {
  if (process_.inherited()) return;
  {
    const std::lock_guard lock(mutex_);
    const auto mapping = mappings_.find(base);
    if (mapping != mappings_.end() && mapping->second.attachment.expired()) mappings_.erase(mapping);
  }
  try {
    process_.ask({.kind = Order::kDetach, .address = address});
  } catch (const std::exception& error) {
    logInfo("while detaching memory: ", error.what());  // a helper that is lost holds none
  }
}

CopyHelper::Attachment CopyHelper::attachHost(const void* data, size_t bytes) {
  const auto begin = reinterpret_cast<uint64_t>(data);
  std::unique_lock lock(mutex_);
  const auto range = hostRanges_.emplace(begin, begin + bytes);
  lock.unlock();
  return {this, [this, range](const void*) {
            if (process_.inherited()) return;
            const std::lock_guard erasing(mutex_);
            hostRanges_.erase(range);
          }};
}

std::optional<CopyHelper::Reach> CopyHelper::reach(const void* data, size_t bytes) {
  const auto begin = reinterpret_cast<uint64_t>(data);
  const std::lock_guard lock(mutex_);
  const auto next = mappings_.upper_bound(begin);
  const auto previous = next == mappings_.begin() ? mappings_.end() : std::prev(next);
  if (previous != mappings_.end()) {
    const auto& [base, mapping] = *previous;
    if (begin + bytes <= base + mapping.bytes) return Reach{true, mapping.address + (begin - base)};
  }
  const auto holds = [&](const auto& range) { return begin + bytes <= range.second; };
  if (std::any_of(hostRanges_.begin(), hostRanges_.upper_bound(begin), holds)) return Reach{};
  // NCCL takes a later allocation in a registered page for registered. An IPC handle shares the whole block around its
  // own allocation, so that is in reach too.
  const uint64_t page = getpagesize();
  for (const auto& neighbour : {previous, next}) {
    if (neighbour == mappings_.end()) continue;
    const auto& [base, mapping] = *neighbour;
    if (mapping.address % page == base % page && pagesHold(base, mapping.bytes, page, begin, begin + bytes)) {
      return Reach{true, mapping.address + begin - base};
    }
  }
  return std::nullopt;
}

void CopyHelper::copy(std::span<const Copy> copies) {
  if (copies.empty()) return;
  if (copies.size() > kMaxCopies) throw Error(Error::kInternal, "an order cannot hold ", copies.size(), " copies");
  Order order{.kind = Order::kCopy, .count = copies.size()};
  std::ranges::copy(copies, order.copies.begin());
  process_.ask(order);
}

}  // namespace hushring::helper
