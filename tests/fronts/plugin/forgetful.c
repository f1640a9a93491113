// forgetful LIBRARY RELEASE: looks for the plugin again as NCCL 2.28 does after its last communicator has closed.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

typedef void Logger(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);
Logger logLikeNccl;

struct NetV11 {
  const char* name;
  int (*init)(void** context, uint64_t id, void* config, Logger*, void* profiler);
};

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
  if (!net || net->init(&context, 1, NULL, logLikeNccl, NULL) != 0 || dlclose(library) != 0) return 1;
  library = dlopen("libnccl-net.so", RTLD_NOW | RTLD_LOCAL);
  puts(library && dlsym(library, "ncclNetPlugin_v11") == net ? "found it again" : "lost it");
  return 0;
}
