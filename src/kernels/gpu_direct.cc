#include "kernels/gpu_direct.h"

#include <filesystem>

#include "base/log.h"
#include "crypto/segment.h"
#include "kernels/driver_calls.h"

namespace hushring {
namespace {

// The GPU's large page. The driver packs smaller allocations together, and a NIC is given access by the page.
constexpr size_t kPageBytes = 2 << 20;

#ifdef __aarch64__
constexpr bool kMayBeGrace = true;
#else
constexpr bool kMayBeGrace = false;
#endif

// Zero where the driver does not know the attribute.
int attributeOf(int device, CUdevice_attribute which) {
  HUSHRING_DRIVER_CALL(getDevice, cuDeviceGet);
  HUSHRING_DRIVER_CALL(getAttribute, cuDeviceGetAttribute);
  CUdevice handle = 0;
  getDevice(&handle, device);
  int value = 0;
  return getAttribute.attempt(&value, which, handle) ? value : 0;
}

// NCCL flushes before Hopper, and on Grace, where a completion and its data take different ways. We also believe a
// driver that promises no order.
bool flushIsNeeded(int device) {
  return kMayBeGrace || attributeOf(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) < 9 ||
         attributeOf(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) <
             CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
}

Descriptor exportDmaBuf(int device, Bytes memory) {
  if (!attributeOf(device, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)) return {};
  HUSHRING_DRIVER_CALL(getHandle, cuMemGetHandleForAddressRange);
  int file = -1;
  const bool exported = getHandle.attempt(&file, reinterpret_cast<CUdeviceptr>(memory.data()), memory.size(),
                                          CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
  return Descriptor(exported ? file : -1);
}

}  // namespace

std::string pciPathOf(int device) {
  char address[32] = {};
  checkCuda(cudaDeviceGetPCIBusId(address, sizeof address, device), "cudaDeviceGetPCIBusId");
  std::error_code absent;
  return std::filesystem::canonical("/sys/bus/pci/devices/" + lowercase(address), absent);
}

GpuDirect::GpuDirect(int device, const Sizer& sizer) : pciPath_(sizer ? pciPathOf(device) : "") {
  const size_t slots = sizer ? sizer(pciPath_) : 0;
  if (slots == 0) return;
  if (!attributeOf(device, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED)) {
    logInfo("staging in host memory, since GPU ", device, " has no GPUDirect RDMA");
    return;
  }
  const size_t bytes = divideRoundingUp(slots * kStagingSlotBytes, kPageBytes) * kPageBytes;
  try {
    memory_ = allocateOnDevice<uint8_t>(bytes);
  } catch (const Error& error) {
    logWarning("staging in host memory, which is slower: ", error.what());
    return;
  }
  bytes_ = bytes;
  // Whatever the program left there must not reach a NIC.
  const CudaStream stream = makeUrgentStream();
  checkCuda(cudaMemsetAsync(memory_.get(), 0, bytes, stream.get()), "clearing staging");
  checkCuda(cudaStreamSynchronize(stream.get()), "clearing staging");
  dmaBuf_ = exportDmaBuf(device, memory());
  needsFlush_ = flushIsNeeded(device);
}

}  // namespace hushring
