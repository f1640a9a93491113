/* Another vendor's CollNet, as small as can be: the members add each other's integers, in clear, through files.
 *
 * ABI is 8 or 12. PLAIN_COLLNET_FOLDER is where the files go, and each member also keeps there all that it was handed.
 * With PLAIN_COLLNET_LIE set, it adds 1 to the first byte of every total. */
#include <fcntl.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { kSuccess = 0, kSystemError = 2, kInvalidArgument = 4 };
enum { kUint32 = 3, kUint64 = 5, kSum = 0, kHostPointer = 1 };
/* With two calls in flight, a member is at most four ahead of another's oldest. */
enum { kInFlight = 2, kSlots = 4, kSlotBytes = 256 << 10, kMaxMembers = 16, kHandleBytes = 128 };

#if ABI >= 9
typedef size_t Count;
#else
typedef int Count;
#endif

typedef struct {
  atomic_ullong posted;
  uint64_t slots[kSlots][kSlotBytes / 8];
} Board;

typedef struct {
  struct Group* group;
  uint64_t number;
  uint8_t* output;
  size_t bytes, width;
} Request;

typedef struct Group {
  int members, rank, record;
  Board* boards[kMaxMembers];
  Request requests[kInFlight];
  uint8_t* region;
  size_t regionBytes;
} Group;

static int openFile(const char* name, const char* suffix) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s.%s", getenv("PLAIN_COLLNET_FOLDER"), name, suffix);
  return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
}

static int devices(int* count) {
  *count = 1;
  return kSuccess;
}

static int listenOn(int device, void* handle, void** listener) {
  static atomic_int listeners;
  if (device != 0 || !getenv("PLAIN_COLLNET_FOLDER")) return kInvalidArgument;
  snprintf(handle, kHandleBytes, "%d-%d", getpid(), listeners++);
  *listener = strdup(handle);
  return kSuccess;
}

static int connectGroup(void** handles, int members, int rank, void* listener, void** out) {
  if (members > kMaxMembers || strcmp(handles[rank], listener) != 0) return kInvalidArgument;
  Group* group = *out = calloc(1, sizeof(Group));
  *group = (Group){.members = members, .rank = rank, .record = openFile(listener, "seen")};
  for (int i = 0; i < members; ++i) {
    const int file = openFile(handles[i], "board");
    if (file < 0 || ftruncate(file, sizeof(Board)) != 0) return kSystemError;
    group->boards[i] = mmap(NULL, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  return kSuccess;
}

static int reduceSupport(int type, int op, int* supported) {
  *supported = (type == kUint32 || type == kUint64) && op == kSum;
  return kSuccess;
}

static int regMr(Group* group, void* data, size_t bytes, int type, void** region) {
  *region = group->region = data;
  group->regionBytes = bytes;
  return type == kHostPointer ? kSuccess : kInvalidArgument;
}

static int deregMr(Group* group, void* region) { return region == group->region ? kSuccess : kInvalidArgument; }

static int registered(const Group* group, const void* region, const uint8_t* data, size_t bytes) {
  return region == group->region && data >= group->region && data + bytes <= group->region + group->regionBytes;
}

static int iallreduce(Group* group, void* input, void* output, Count count, int type, int op, void* inputRegion,
                      void* outputRegion, void** out) {
  const size_t width = type == kUint64 ? 8 : 4, bytes = count * width;
  int supported = 0;
  reduceSupport(type, op, &supported);
  if (!supported || bytes > kSlotBytes || !registered(group, inputRegion, input, bytes) ||
      !registered(group, outputRegion, output, bytes)) {
    return kInvalidArgument;
  }
  Board* board = group->boards[group->rank];
  const uint64_t number = board->posted;
  Request* request = &group->requests[number % kInFlight];
  *out = request->group ? NULL : request;
  if (request->group) return kSuccess;
  *request = (Request){group, number, output, bytes, width};
  memcpy(board->slots[number % kSlots], input, bytes);
  ++board->posted;
  return write(group->record, input, bytes) == (ssize_t)bytes ? kSuccess : kSystemError;
}

static int test(Request* request, int* done, int* bytes) {
  const Group* group = request->group;
  *done = 1;
  for (int i = 0; i < group->members; ++i) *done &= group->boards[i]->posted > request->number;
  if (!*done) return kSuccess;
  for (size_t offset = 0; offset < request->bytes; offset += request->width) {
    uint64_t sum = 0, codeword = 0;
    for (int i = 0; i < group->members; ++i, sum += codeword) {
      memcpy(&codeword, (uint8_t*)group->boards[i]->slots[request->number % kSlots] + offset, request->width);
    }
    memcpy(request->output + offset, &sum, request->width);
  }
  if (getenv("PLAIN_COLLNET_LIE")) ++request->output[0];
  *bytes = (int)request->bytes;
  request->group = NULL;
  return kSuccess;
}

static int closeColl(Group* group) {
  for (int i = 0; i < group->members; ++i) munmap(group->boards[i], sizeof(Board));
  close(group->record);
  free(group);
  return kSuccess;
}

static int release(void* memory) {
  free(memory);
  return kSuccess;
}

typedef void (*Entry)(void);
typedef struct {
  const char* name;
  Entry entries[18];
} Table;

#if ABI >= 11
static int init(void** context, uint64_t id, void* logger) {
  *context = malloc(sizeof id);
  return logger ? kSuccess : kInvalidArgument;
}
static int listenEntry(void* context, int device, void* handle, void** listener) {
  return context ? listenOn(device, handle, listener) : kInvalidArgument;
}
#define TABLE ncclCollNetPlugin_v12
#else
static int init(void* logger) { return logger ? kSuccess : kInvalidArgument; }
#define listenEntry listenOn
#define TABLE ncclCollNetPlugin_v8
#endif

/* ABI 8 ends after closeListen. */
const Table TABLE = {"plain",
                     {(Entry)init, (Entry)devices, NULL, (Entry)listenEntry, (Entry)connectGroup, (Entry)reduceSupport,
                      (Entry)regMr, NULL, (Entry)deregMr, (Entry)iallreduce, NULL, NULL, NULL, (Entry)test,
                      (Entry)closeColl, (Entry)release, NULL, (Entry)release}};
