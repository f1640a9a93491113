// Device memory from the cuMem API, as NCCL allocates its buffers.
#pragma once

#include "kernels/driver_calls.h"

namespace hushring::helper {

// On the current device.
class ShareableMemory {
 public:
  static bool isSupported() {
    HUSHRING_DRIVER_CALL(getAttribute, cuDeviceGetAttribute);
    int supported = 0;
    return getAttribute.attempt(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
                                currentDevice()) &&
           supported != 0;
  }

  explicit ShareableMemory(size_t bytes, int handleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    HUSHRING_DRIVER_CALL(getGranularity, cuMemGetAllocationGranularity);
    HUSHRING_DRIVER_CALL(create, cuMemCreate);
    HUSHRING_DRIVER_CALL(release, cuMemRelease);
    HUSHRING_DRIVER_CALL(reserve, cuMemAddressReserve);
    HUSHRING_DRIVER_CALL(map, cuMemMap);
    HUSHRING_DRIVER_CALL(setAccess, cuMemSetAccess);
    const CUmemAllocationProp properties{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                         .requestedHandleTypes = static_cast<CUmemAllocationHandleType>(handleTypes),
                                         .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = currentDevice()}};
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    size_t grain = 0;
    getGranularity(&grain, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    bytes_ = (bytes + grain - 1) / grain * grain;
    CUmemGenericAllocationHandle allocation = 0;
    create(&allocation, bytes_, &properties, 0);
    try {
      reserve(&address_, bytes_, 0, 0, 0);
      map(address_, bytes_, 0, allocation, 0);
      setAccess(address_, bytes_, &access, 1);
    } catch (const Error&) {
      release.attempt(allocation);
      unmap();
      throw;
    }
    release.attempt(allocation);  // the mapping keeps it
  }
  ShareableMemory(const ShareableMemory&) = delete;
  ShareableMemory& operator=(const ShareableMemory&) = delete;
  ~ShareableMemory() { unmap(); }

  uint8_t* data() const { return reinterpret_cast<uint8_t*>(address_); }

 private:
  static int currentDevice() {
    int device = 0;
    checkCuda(cudaGetDevice(&device), "cudaGetDevice");
    return device;
  }

  void unmap() noexcept {
    if (!address_) return;
    unmap_.attempt(address_, bytes_);
    free_.attempt(address_, bytes_);
  }

  HUSHRING_DRIVER_CALL(unmap_, cuMemUnmap);
  HUSHRING_DRIVER_CALL(free_, cuMemAddressFree);
  CUdeviceptr address_ = 0;
  size_t bytes_ = 0;
};

}  // namespace hushring::helper
