// Measures Tenc, the cost model's time for one chunk, on either engine. It stands for sealing and for opening, so a
// sample is the mean of the two.
#pragma once

#include "base/settings.h"
#include "base/thread_pool.h"
#include "tune/fit.h"

namespace hushring::tuning {

// What a record costs one end, whatever its size.
struct RecordCost {
  double header = 0, systemCall = 0;  // microseconds

  static RecordCost measure(unsigned repeats);
  double total() const { return header + systemCall; }
};

struct EngineTimes {
  std::vector<SealSample> fitted;
  std::vector<SealSample> heldOut;  // of other sizes, to test the fit on
};

// Each time includes the record's cost. `repeats` is per sample.
EngineTimes timeHost(ThreadPool& threadPool, Cipher cipher, const RecordCost& record, unsigned repeats);
// With a worker waiting, as under NCCL.
EngineTimes timeDevice(int device, Cipher cipher, const RecordCost& record, unsigned repeats);

// Throws, saying why, if there is no such GPU.
std::string gpuName(int device);

}  // namespace hushring::tuning
