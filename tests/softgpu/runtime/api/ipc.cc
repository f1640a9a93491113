// IPC handles, through which another process maps what cudaMalloc has allocated.
#include "runtime/foreign_file.h"
#include "runtime/memory.h"
#include "runtime/scheduler.h"

using namespace softgpu;

namespace {

void get_handle(void* handle, uint64_t address) {
  current_device();
  const std::optional<Allocation> allocation = memory().find(address);
  if (!allocation || allocation->kind != Allocation::Kind::Device || allocation->imported) {
    throw Error{cudaErrorInvalidValue};
  }
  scheduler().enter_context(*allocation->device);
  const auto paused = scheduler().pause_devices();
  ForeignFile::name(memory().share(*allocation), handle);
}

uint64_t open_handle(const void* handle) {
  Device& device = current_device();
  const ForeignFile foreign = ForeignFile::at(handle);
  require(foreign.process != ForeignFile::this_process(), "a process cannot open its own handle",
          cudaErrorDeviceUninitialized);
  const int file = foreign.open();
  const uint64_t address = memory().reserve(foreign.bytes, 1);
  memory().map({Allocation::Kind::Device, address, foreign.bytes, &device, 0, {}, true}, file);
  close(file);
  return address;
}

void close_handle(uint64_t address) {
  const std::optional<Allocation> allocation = memory().find(address);
  require(allocation && allocation->begin == address && allocation->kind == Allocation::Kind::Device &&
              allocation->imported,
          "not the start of an opened handle's memory");
  scheduler().drain(current_device());
  memory().release(*allocation);
}

}  // namespace

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return runtime_call([&] { get_handle(handle, address_of(pointer)); });
}
cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned) {
  return runtime_call([&] { *pointer = pointer_to(open_handle(&handle)); });
}
cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return runtime_call([&] { close_handle(address_of(pointer)); });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return driver_call([&] { get_handle(handle, address); });
}
CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned) {
  return driver_call([&] { *address = open_handle(&handle); });
}
CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return driver_call([&] { close_handle(address); });
}
