#include "kernels/helper/copy_helper.h"

#include <algorithm>

#include "base/log.h"
#include "kernels/driver_calls.h"

namespace hushring::helper {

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

CopyHelper::Attachment CopyHelper::attach(const void* data, size_t bytes) {
  const auto begin = reinterpret_cast<CUdeviceptr>(data);
  const RelaxedCaptureGuard relaxed;
  CUdeviceptr base = 0;
  size_t size = 0;
  driver_->getRange(&base, &size, begin);
  if (bytes > size - (begin - base)) throw Error(Error::kUsage, "the memory spans several allocations");
  // An address may be reused while an attachment of what was there is still held, and an id never is.
  unsigned long long id = 0;
  if (!driver_->getAttribute.attempt(&id, CU_POINTER_ATTRIBUTE_BUFFER_ID, begin)) id = 0;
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
  if (const auto next = mappings_.upper_bound(begin); next != mappings_.begin()) {
    const auto& [base, mapping] = *std::prev(next);
    if (begin + bytes <= base + mapping.bytes) return Reach{true, mapping.address + (begin - base)};
  }
  const auto holds = [&](const auto& range) { return begin + bytes <= range.second; };
  if (std::any_of(hostRanges_.begin(), hostRanges_.upper_bound(begin), holds)) return Reach{};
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
