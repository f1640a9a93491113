// as_nccl LIBRARY RELEASE: starts the plugin as that release of NCCL would, without loading an environment plugin.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>

typedef void Logger(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);
Logger logLikeNccl;

struct NetV11 {
  const char* name;
  int (*init)(void** context, uint64_t id, void* config, Logger*, void* profiler);
};

__attribute__((used)) static const char kBanner[] = "NCCL version 2.0.0+cuda0.0";  // by which the guard knows NCCL
static int release;

__attribute__((visibility("default"))) int ncclGetVersion(int* code) {
  *code = release;
  return 0;
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  release = (int)strtol(argv[2], NULL, 10);
  void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  const struct NetV11* net = library ? dlsym(library, "ncclNetPlugin_v11") : NULL;
  static void* context;  // stays open
  return !net || net->init(&context, 1, NULL, logLikeNccl, NULL) != 0;
}
