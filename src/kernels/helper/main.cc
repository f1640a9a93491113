// hushring-copy-helper VERSION DRIVER: maps another process's GPU memory, and copies it to and from memory that the two
// share. It has a CUDA context of its own, so nothing that the other process does to its context can hold a copy up.
// It launches no kernel and knows no key.
#include <cuda.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "kernels/helper/orders.h"

namespace hushring::helper {
namespace {

constexpr size_t kLineBytes = 128, kWordBytes = 4;

void* driver;

// cuda.h renames most functions to their newest revision.
#define HUSHRING_QUOTE(name) #name
#define FIND(function) reinterpret_cast<decltype(&(function))>(find(HUSHRING_QUOTE(function)))
#define CALL(function, ...) check(FIND(function)(__VA_ARGS__), #function)

void* find(const char* name) {
  void* const function = dlsym(driver, name);
  if (!function) throw std::runtime_error(std::string("the driver lacks ") + name);
  return function;
}

void check(CUresult status, const char* function) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  FIND(cuGetErrorName)(status, &name);
  throw std::runtime_error(std::string(function) + ": " + (name ? name : std::to_string(status)));
}

// The plugin's process holds a record lock on the file. No child inherits that, as it would the socket, and the kernel
// releases it however the process ends.
void exitWithOwnerOf(int file) {
  std::thread([file] {
    flock lock{.l_type = F_WRLCK, .l_whence = SEEK_SET};
    while (fcntl(file, F_SETLKW, &lock) != 0 && errno == EINTR) continue;
    _exit(0);
  }).detach();
}

class Helper {
 public:
  uint64_t carryOut(const Order& order, int file) {
    switch (order.kind) {
      case Order::kStart:
        start(order, file);
        return getpid();
      case Order::kAttachDescriptor:
        return map(reinterpret_cast<void*>(intptr_t{file}), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, order.bytes);
      case Order::kAttachFabric:
        return map(const_cast<uint8_t*>(order.handle.data()), kFabricHandleType, order.bytes);
      case Order::kAttachIpc:
        return open(order);
      case Order::kDetach:
        detach(order.address);
        return 0;
      case Order::kCopy:
        copy(order);
        return 0;
    }
    throw std::runtime_error("an unknown order");
  }

 private:
  void start(const Order& order, int file) {
    exitWithOwnerOf(dup(file));
    shared_ = static_cast<uint8_t*>(mmap(nullptr, kSharedBytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
    if (shared_ == MAP_FAILED) throw std::runtime_error("cannot map the shared memory");
    madvise(shared_, kSharedBytes, MADV_DONTDUMP);  // it holds plaintext
    CALL(cuInit, 0);
    device_ = deviceWith(order.handle.data());
    CUcontext context = nullptr;
    CALL(cuDevicePrimaryCtxRetain, &context, device_);
    CALL(cuCtxSetCurrent, context);
    // A context reserves GPU memory for these, which only kernels use. A refusal costs nothing else.
    for (const CUlimit limit : {CU_LIMIT_STACK_SIZE, CU_LIMIT_MALLOC_HEAP_SIZE, CU_LIMIT_PRINTF_FIFO_SIZE}) {
      FIND(cuCtxSetLimit)(limit, 0);
    }
    CALL(cuMemHostRegister, shared_, kSharedBytes, 0);
    CALL(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }

  static CUdevice deviceWith(const uint8_t* wanted) {
    int count = 0;
    CALL(cuDeviceGetCount, &count);
    for (int ordinal = 0; ordinal < count; ++ordinal) {
      CUdevice device = 0;
      CUuuid uuid{};
      CALL(cuDeviceGet, &device, ordinal);
      CALL(cuDeviceGetUuid_v2, &uuid, device);
      if (std::memcmp(&uuid, wanted, sizeof uuid) == 0) return device;
    }
    throw std::runtime_error("it cannot see the GPU; has CUDA_VISIBLE_DEVICES changed since CUDA started?");
  }

  uint64_t map(void* shareable, int type, size_t bytes) {
    CUmemGenericAllocationHandle allocation = 0;
    CALL(cuMemImportFromShareableHandle, &allocation, shareable, static_cast<CUmemAllocationHandleType>(type));
    CUdeviceptr address = 0;
    const CUmemAccessDesc access{{.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device_},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUresult status = FIND(cuMemAddressReserve)(&address, bytes, 0, 0, 0);
    if (status == CUDA_SUCCESS) status = FIND(cuMemMap)(address, bytes, 0, allocation, 0);
    FIND(cuMemRelease)(allocation);  // the mapping keeps it
    if (status == CUDA_SUCCESS) status = FIND(cuMemSetAccess)(address, bytes, &access, 1);
    if (status != CUDA_SUCCESS && address) unmap(address, bytes);
    check(status, "cuMemMap");
    mapped_[address] = bytes;
    return address;
  }

  static void unmap(CUdeviceptr address, size_t bytes) {
    FIND(cuMemUnmap)(address, bytes);
    FIND(cuMemAddressFree)(address, bytes);
  }

  static uint64_t open(const Order& order) {
    CUipcMemHandle handle{};
    std::memcpy(&handle, order.handle.data(), sizeof handle);
    CUdeviceptr address = 0;
    CALL(cuIpcOpenMemHandle, &address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    return address;
  }

  void detach(CUdeviceptr address) {
    if (const auto mapping = mapped_.extract(address)) return unmap(address, mapping.mapped());
    CALL(cuIpcCloseMemHandle, address);
  }

  void copy(const Order& order) {
    try {
      for (size_t i = 0; i < order.count; ++i) enqueue(order.copies.at(i));
    } catch (const std::exception&) {
      FIND(cuStreamSynchronize)(stream_);  // nothing may be written after the reply
      throw;
    }
    CALL(cuStreamSynchronize, stream_);
  }

  void enqueue(const Copy& copy) {
    if (copy.offset > kSharedBytes || copy.bytes > kSharedBytes - copy.offset) {
      throw std::runtime_error("a copy is outside the shared memory");
    }
    uint8_t* const host = shared_ + copy.offset;
    if (copy.kind == Copy::kRead) return CALL(cuMemcpyDtoHAsync, host, copy.address, copy.bytes, stream_);
    // One copy promises no order among its bytes, and a stream does among its copies. So each word of a line gets a
    // copy of its own, which spans all lines.
    const size_t ordered = copy.kind == Copy::kWriteInOrder ? copy.bytes / kWordBytes * kWordBytes : 0;
    for (size_t at = 0; at < std::min(ordered, kLineBytes); at += kWordBytes) {
      const CUDA_MEMCPY2D column{.srcMemoryType = CU_MEMORYTYPE_HOST,
                                 .srcHost = host + at,
                                 .srcPitch = kLineBytes,
                                 .dstMemoryType = CU_MEMORYTYPE_DEVICE,
                                 .dstDevice = copy.address + at,
                                 .dstPitch = kLineBytes,
                                 .WidthInBytes = kWordBytes,
                                 .Height = (ordered - at + kLineBytes - 1) / kLineBytes};
      CALL(cuMemcpy2DAsync, &column, stream_);
    }
    if (ordered == copy.bytes) return;
    CALL(cuMemcpyHtoDAsync, copy.address + ordered, host + ordered, copy.bytes - ordered, stream_);
  }

  uint8_t* shared_ = nullptr;
  CUdevice device_ = 0;
  CUstream stream_ = nullptr;
  std::map<CUdeviceptr, size_t> mapped_;  // the cuMem allocations
};

// False once the other process has gone. `file` is the descriptor that came with the order, or -1.
bool receive(Order& order, int& file) {
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof file)];
  iovec body{&order, sizeof order};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  ssize_t got = 0;
  while ((got = recvmsg(STDIN_FILENO, &message, 0)) < 0 && errno == EINTR) continue;
  if (got != sizeof order) return false;
  file = -1;
  if (const cmsghdr* const passed = CMSG_FIRSTHDR(&message)) std::memcpy(&file, CMSG_DATA(passed), sizeof file);
  return true;
}

[[noreturn]] void serve(const std::string& version, const char* library) {
  // Schedulers signal every process of a job, which may then need its collectives to write a checkpoint. The signals
  // have been blocked since before this program began, and ignoring them discards those that came meanwhile.
  for (int number = 1; number < NSIG; ++number) std::signal(number, number == SIGCHLD ? SIG_DFL : SIG_IGN);
  Helper helper;
  Order order{};
  for (int file = -1; receive(order, file);) {
    Reply reply;
    try {
      if (version != kVersion) throw std::runtime_error(std::string("it is of release ") + kVersion);
      if (!driver) driver = dlopen(library, RTLD_NOW | RTLD_LOCAL);
      if (!driver) throw std::runtime_error(dlerror());
      reply.value = helper.carryOut(order, file);
    } catch (const std::exception& error) {
      std::snprintf(reply.error.data(), reply.error.size(), "%s", error.what());
    }
    if (file >= 0) close(file);
    if (send(STDIN_FILENO, &reply, sizeof reply, MSG_NOSIGNAL) < 0) break;
  }
  _exit(0);
}

}  // namespace
}  // namespace hushring::helper

int main(int argc, char** argv) {
  using namespace hushring::helper;
  if (argc == 3) serve(argv[1], argv[2]);
  std::fprintf(stderr, "%s %s: Hushring's NCCL plugin starts this program by itself\n", kProgramName, kVersion);
  return 2;
}
