// libmock-verbs.so stands in for libibverbs and its NICs, through shared memory between the processes of one machine.
// It aborts the process when its caller asks for remote access, sends to a queue pair that is not ready or has posted
// nothing, overruns a queue, or names memory that is not registered.
//
// MOCK_VERBS lists words that change it:
//   devices=N       how many there are, each with one RoCE port (2)
//   infiniband      the ports are InfiniBand
//   down            no port is active
//   no_path         no queue pair can be connected
//   no_queue_pairs  none can be made
//   lockable=BYTES  the most that one region may have
//   dead=N          device N loses all that it sends; `dead=9` is every device
//   rails_only      a device reaches only those of its own number
//   reports_loss    a lost packet is an error at once, where otherwise nothing ever happens
//   no_acks         messages arrive, and are never acknowledged
//   keeps_empty     a message that the meddler has emptied arrives
//   no_dmabuf, no_peermem  softgpu's device memory cannot be registered in that way
// What arrives in device memory becomes visible only when the NIC has read from there.
// MOCK_VERBS_SYSFS is a folder with one for each device, as /sys/class/infiniband has. MOCK_VERBS_STATS gets the counts
// below at exit, as JSON. WIRETAP_FILE and WIRETAP_FLIP work as in wiretap.c, on messages other than trials.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

namespace hushring::testing {

struct MockVerbs {
  // Replaces the words of MOCK_VERBS.
  void (*configure)(const char* words);
  // Whether the GPU's registered memory holds nothing but zeros, and bytes that a NIC has carried from or to there.
  bool (*holdsOnlyWhatWasCarried)();
  // Sees each message but trials and flushes, and may change it. One that it empties is acknowledged and dropped.
  std::function<void(std::vector<uint8_t>& message)> meddler;
  // Called with true before each post or poll, and with false after it.
  void (*aroundDataPath)(bool entering);

  // Of what this process has sent and received, by where it lay.
  std::atomic<uint64_t> hostBytes, deviceBytes;
  std::atomic<uint64_t> messages, flushes, dmaBufRegions, peerMemoryRegions, queuePairs, postedBytes;
  std::atomic<uint64_t> sentFrom[8];  // bytes, by device
  // Of the last queue pair that was connected.
  std::atomic<int> gidIndex, trafficClass, serviceLevel, pkeyIndex, ackTimeout, retries;
};

}  // namespace hushring::testing

extern "C" hushring::testing::MockVerbs mockVerbs;
