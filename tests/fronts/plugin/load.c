// load LIBRARY: uses the plugin from plain C as NCCL 2.22 does, with no C++ runtime or CUDA library loaded beforehand.
#include <dlfcn.h>
#include <stdio.h>

#define REQUIRE(condition)                       \
  if (!(condition)) {                            \
    fprintf(stderr, "failed: %s\n", #condition); \
    return 1;                                    \
  }

typedef void Logger(int level, unsigned long subsystems, const char* file, int line, const char* format, ...);
Logger logLikeNccl;

struct NetV8 {
  const char* name;
  int (*init)(Logger*);
  int (*devices)(int* count);
  int (*getProperties)(int device, void* properties);
  int (*listen)(int device, void* handle, void** listener);
  void* unused[11];
  int (*closeListen)(void* listener);
};

int main(int argc, char** argv) {
  REQUIRE(argc == 2);
  void* listener = NULL;
  for (int round = 0; round < 2; ++round) {
    void* library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) fprintf(stderr, "%s\n", dlerror());
    REQUIRE(library);
    const struct NetV8* net = dlsym(library, "ncclNetPlugin_v8");
    REQUIRE(net);
    if (round == 0) {
      REQUIRE(net->init(logLikeNccl) == 0);  // NCCL does not repeat this after a reload
    } else {
      REQUIRE(net->closeListen(listener) == 0);
    }
    int count = 0;
    char handle[128];
    REQUIRE(net->devices(&count) == 0 && net->listen(0, handle, &listener) == 0 && listener);
    printf("%s has %d device\n", net->name, count);
    REQUIRE(dlclose(library) == 0);
  }
  return 0;
}
