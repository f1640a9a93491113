// NVML on a machine with one GPU whose NVLink fabric is up. TEST_NVLINK_CLUSTER=1 gives that fabric the id that only a
// rack has.
#include <stdlib.h>

// nvmlGpuFabricInfo_v2_t
struct FabricInfo {
  unsigned version;
  unsigned char cluster[16];
  int status;
  unsigned clique;
  unsigned char state;
  unsigned health;
};

int nvmlInit_v2(void) { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** device) {
  *device = NULL;
  return index != 0;
}

int nvmlDeviceGetGpuFabricInfoV(void* device, struct FabricInfo* info) {
  const char* const cluster = getenv("TEST_NVLINK_CLUSTER");
  if (device || info->version != 0x02000024) return 25;  // NVML_ERROR_ARGUMENT_VERSION_MISMATCH
  *info = (struct FabricInfo){.version = info->version, .cluster[15] = cluster && *cluster == '1', .state = 3};
  return 0;
}
