// A site's profiler, built once for each VERSION of NCCL's table. It asks for the events in SITE_MASK, and after its
// third collective for those in SITE_LATER_MASK. It prints each with its parent's type, and aborts if it is handed an
// object that it did not make, or has finalized. It shares no declaration with the plugin.
#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>

namespace {

struct Descriptor {
#if VERSION == 4
  uint8_t type;
#else
  uint64_t type;
#endif
  void* parent;
  int rank;
  alignas(8) pid_t origin;  // of a proxy operation
};

std::mutex mutex;
std::set<void*>& objects = *new std::set<void*>;  // each holds its type, or 0 for a context
int* activationMask;
int collectives;

uint64_t typeOf(void* object) {
  if (!objects.contains(object)) std::abort();
  return *static_cast<uint64_t*>(object);
}

void askFor(const char* variable) {
  if (const char* const mask = std::getenv(variable)) *activationMask = static_cast<int>(std::strtol(mask, nullptr, 0));
}

#if VERSION == 4
int init(void** context, int* mask, const char*, uint64_t, int nodes, int ranks, int rank, void*) {
#else
int init(void** context, uint64_t, int* mask, const char*, int nodes, int ranks, int rank, void*) {
#endif
  const std::lock_guard lock(mutex);
  *context = *objects.insert(new uint64_t(0)).first;
  activationMask = mask;
  askFor("SITE_MASK");
  std::fprintf(stderr, "site: init %d %d %d\n", nodes, ranks, rank);
  return 0;
}

int startEvent(void* context, void** handle, const Descriptor* event) {
  const std::lock_guard lock(mutex);
  if (event->type == 8 && event->origin != getpid()) {  // under PXN, neither context nor parent means anything here
    std::fprintf(stderr, "site: start 8 of another process\n");
    *handle = *objects.insert(new uint64_t(event->type)).first;
    return 0;
  }
  if (typeOf(context) != 0) std::abort();
  std::fprintf(stderr, "site: start %lu under %lu\n", uint64_t{event->type}, event->parent ? typeOf(event->parent) : 0);
  *handle = *objects.insert(new uint64_t(event->type)).first;
  if (event->type == 2 && ++collectives == 3) askFor("SITE_LATER_MASK");
  return 0;
}

int stopEvent(void* handle) {
  const std::lock_guard lock(mutex);
  std::fprintf(stderr, "site: stop %lu\n", typeOf(handle));
  return 0;
}

int recordEventState(void* handle, int state, void*) {
  const std::lock_guard lock(mutex);
  std::fprintf(stderr, "site: state %d of %lu\n", state, typeOf(handle));
  return 0;
}

int finalize(void* context) {
  const std::lock_guard lock(mutex);
  std::fprintf(stderr, "site: finalize %lu\n", typeOf(context));
  objects.erase(context);
  return 0;
}

}  // namespace

struct Table {
  const char* name;
  decltype(&::init) init;
  int (*start)(void*, void**, const Descriptor*);
  int (*stop)(void*);
  int (*record)(void*, int, void*);
  int (*finalize)(void*);
};

extern "C" {
Table TABLE = {"site", init, startEvent, stopEvent, recordEventState, finalize};
}
