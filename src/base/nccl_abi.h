// NCCL's net, CollNet and tuner plugin ABIs on 64-bit Linux. Only layouts and values matter, so the names are ours.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace hushring::nccl {

enum class Result : int {
  kSuccess = 0,
  kCudaError = 1,
  kSystemError = 2,
  kInternalError = 3,
  kInvalidArgument = 4,
  kInvalidUsage = 5,
  kRemoteError = 6,
};

enum class LogLevel : int { kWarn = 2, kInfo = 3 };
inline constexpr unsigned long kSubsystemInit = 0x1, kSubsystemNet = 0x10, kSubsystemAll = ~0UL;
using Logger = void (*)(LogLevel level, unsigned long subsystems, const char* file, int line, const char* format, ...);

inline constexpr int kHostPointer = 1, kDevicePointer = 2, kDmaBufPointer = 4;
inline constexpr size_t kHandleBytes = 128;

// Stands in for a member that an ABI version lacks. Empty members overlap only if their types differ, hence kId.
template <int kId>
struct Absent {
  constexpr Absent() = default;
  template <class T>
  constexpr Absent(const T&) {}
};
template <bool kPresent, class T, int kId>
using If = std::conditional_t<kPresent, T, Absent<kId>>;

template <int kVersion>
struct Properties {
  struct Members {
    int count;
    int devices[kVersion >= 12 ? 8 : 4];
  };

  const char* name;
  const char* pciPath;
  uint64_t guid;
  int pointerSupport;
  [[no_unique_address]] If<kVersion >= 8, int, 0> registrationIsGlobal;
  [[no_unique_address]] If<kVersion >= 9, int, 1> forceFlush;
  int megabits;
  int port;
  float latency;
  int maxConnections;
  int maxGroupedReceives;
  [[no_unique_address]] If<kVersion >= 7, int, 2> deviceType;
  [[no_unique_address]] If<kVersion >= 7, int, 3> deviceVersion;
  [[no_unique_address]] If<kVersion >= 9, Members, 4> members;
  [[no_unique_address]] If<kVersion >= 9, size_t, 5> maxPointToPointBytes;
  [[no_unique_address]] If<kVersion >= 9, size_t, 6> maxCollectiveBytes;
  [[no_unique_address]] If<kVersion >= 11, int, 7> maxMultiRequests;
  [[no_unique_address]] If<kVersion >= 12, int16_t, 8> rail;
  [[no_unique_address]] If<kVersion >= 12, int16_t, 9> plane;
};
static_assert(sizeof(Properties<6>) == 48 && sizeof(Properties<7>) == 56 && sizeof(Properties<8>) == 64);
static_assert(sizeof(Properties<9>) == 104 && sizeof(Properties<10>) == 104);
static_assert(sizeof(Properties<11>) == 112 && sizeof(Properties<12>) == 128);

template <class... Parameters>
using Call = Result (*)(Parameters...);

// What we never read: the profiler callback and handles, the traffic class, and the device handle.
using Unused = void*;

// Converts the size argument of any ABI version to one type.
constexpr int64_t widen(int size) { return size; }
constexpr int64_t widen(size_t size) { return static_cast<int64_t>(std::min<size_t>(size, INT64_MAX)); }

template <int kVersion>
struct NetTable {
  template <int kSince, class New, class Old>
  using Since = std::conditional_t<kVersion >= kSince, New, Old>;
  using Size = Since<9, size_t, int>;

  const char* name;
  Since<11, Call<void** /*context*/, uint64_t /*commId*/, Unused, Logger, Unused>,
        Since<10, Call<Logger, Unused>, Call<Logger>>>
      init;
  Call<int*> devices;
  Call<int, Properties<kVersion>*> getProperties;
  Since<11, Call<void* /*context*/, int, void*, void**>, Call<int /*device*/, void* /*handle*/, void**>> listen;
  Since<11, Call<void* /*context*/, int, void*, void**, Unused>,
        Since<10, Call<int, Unused, void*, void**, Unused>,
              Since<7, Call<int, void*, void**, Unused>, Call<int /*device*/, void* /*handle*/, void**>>>>
      connect;
  Since<7, Call<void*, void**, Unused>, Call<void* /*listener*/, void**>> accept;
  Call<void* /*connection*/, void*, Since<8, size_t, int>, int /*pointer type*/, void** /*region*/> regMr;
  Call<void* /*connection*/, void*, size_t, int /*pointer type*/, uint64_t /*offset*/, int /*file*/, void**>
      regMrDmaBuf;
  Call<void* /*connection*/, void* /*region*/> deregMr;
  Since<10, Call<void*, void*, Size, int, void*, Unused, void**>,
        Call<void* /*connection*/, void*, Size, int /*tag*/, void* /*region*/, void** /*request*/>>
      isend;
  Since<10, Call<void*, int, void**, Size*, int*, void**, Unused, void**>,
        Call<void* /*connection*/, int /*count*/, void**, Size*, int* /*tags*/, void** /*regions*/, void**>>
      irecv;
  Call<void* /*connection*/, int /*count*/, void**, int*, void** /*regions*/, void** /*request*/> iflush;
  Call<void* /*request*/, int* /*done*/, int* /*sizes*/> test;
  Call<void*> closeSend, closeRecv, closeListen;
  [[no_unique_address]] If<kVersion >= 7, Unused, 0> getDeviceMr;
  [[no_unique_address]] If<kVersion >= 7, Unused, 1> irecvConsumed;
  [[no_unique_address]] If<kVersion >= 9, Unused, 2> makeVDevice;
  [[no_unique_address]] If<kVersion >= 11, Call<void* /*context*/>, 3> finalize;
  [[no_unique_address]] If<kVersion >= 11, Unused, 4> setNetAttr;
};
static_assert(sizeof(NetTable<6>) == 136 && sizeof(NetTable<7>) == 152 && sizeof(NetTable<8>) == 152);
static_assert(sizeof(NetTable<9>) == 160 && sizeof(NetTable<10>) == 160);
static_assert(sizeof(NetTable<11>) == 176 && sizeof(NetTable<12>) == 176);

template <int kVersion>
struct CollNetTable {
  template <int kSince, class New, class Old>
  using Since = std::conditional_t<kVersion >= kSince, New, Old>;

  const char* name;
  Since<11, Call<void** /*context*/, uint64_t /*commId*/, Logger>, Call<Logger>> init;
  Call<int*> devices;
  Call<int, Properties<kVersion>*> getProperties;
  Since<11, Call<void* /*context*/, int, void*, void**>, Call<int /*device*/, void* /*handle*/, void**>> listen;
  Call<void** /*handles*/, int /*members*/, int /*rank*/, void* /*listener*/, void** /*group*/> connect;
  Call<int /*type*/, int /*op*/, int*> reduceSupport;
  Call<void* /*group*/, void*, Since<8, size_t, int>, int /*pointer type*/, void** /*region*/> regMr;
  Unused regMrDmaBuf;
  Call<void* /*group*/, void* /*region*/> deregMr;
  Call<void* /*group*/, void* /*input*/, void* /*output*/, Since<9, size_t, int> /*count*/, int /*type*/, int /*op*/,
       void* /*input region*/, void* /*output region*/, void** /*request*/>
      iallreduce;
  [[no_unique_address]] If<kVersion >= 8, Unused, 0> iallgather;
  [[no_unique_address]] If<kVersion >= 8, Unused, 1> ireducescatter;
  Call<void* /*group*/, void*, int, void* /*region*/, void** /*request*/> iflush;
  Call<void* /*request*/, int* /*done*/, int* /*size*/> test;
  Call<void*> closeColl, closeListen;
  [[no_unique_address]] If<kVersion >= 9, Unused, 2> makeVDevice;
  [[no_unique_address]] If<kVersion >= 11, Call<void* /*context*/>, 3> finalize;
};
static_assert(sizeof(CollNetTable<6>) == 120 && sizeof(CollNetTable<7>) == 120 && sizeof(CollNetTable<8>) == 136);
static_assert(sizeof(CollNetTable<9>) == 144 && sizeof(CollNetTable<10>) == 144);
static_assert(sizeof(CollNetTable<11>) == 152 && sizeof(CollNetTable<12>) == 152);

// The rows and columns of a tuner's cost table, in which a negative entry is not available.
enum class Algorithm { kTree, kRing, kCollNetDirect, kCollNetChain, kNvls, kNvlsTree };
enum class Protocol { kLl, kLl128, kSimple };
inline constexpr int kProtocols = 3;
inline constexpr int kAllreduce = 4;

template <int kVersion>
struct TunerTable {
  template <int kSince, class New, class Old>
  using Since = std::conditional_t<kVersion >= kSince, New, Old>;
  template <class... Rest>
  using GetCollInfo = Call<void* /*context*/, int /*function*/, size_t /*bytes*/, int /*pipelined operations*/,
                           float** /*costs*/, int /*algorithms*/, int /*protocols*/, Rest...>;

  const char* name;
  Since<5, Call<void** /*context*/, uint64_t /*commId*/, size_t, size_t, Logger, Unused, Unused>,
        Call<size_t /*ranks*/, size_t /*nodes*/, Logger, void** /*context*/>>
      init;
  Since<4, GetCollInfo<int /*registered*/, int*>, GetCollInfo<int* /*channels*/>> getCollInfo;
  Call<void* /*context*/> finalize;
  [[no_unique_address]] If<kVersion >= 6, Unused, 0> getChunkSize;
};
static_assert(sizeof(TunerTable<3>) == 32 && sizeof(TunerTable<5>) == 32 && sizeof(TunerTable<6>) == 40);

}  // namespace hushring::nccl
