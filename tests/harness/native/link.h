// Both ends of a connection in one process, on loopback, driven by the test's thread.
#pragma once

#include "base/counters.h"
#include "harness/native/helpers.h"
#include "harness/native/relay.h"
#include "net/network.h"

namespace hushring::testing {

using Buffer = std::vector<uint8_t>;

inline const Region kHost;
inline constexpr uint32_t kTag = 7;
// Where a data socket's first record begins.
inline constexpr size_t kFirstRecord = Preamble::kBytes + kJoinBytes;

Network loopbackNetwork(const Settings& settings, const JobKey& key, bool ipv6 = false);

// Polls until `step` returns true, and fails the test by an exception if that takes 30 seconds.
void waitUntil(const std::function<bool()>& step);

struct Link {
  struct Options {
    Settings sending = {.poolBytes = 32 << 20}, receiving = sending;
    Relay::Meddler meddler;
    bool ipv6 = false;
  };

  // Only listens.
  explicit Link(const Options& options);
  // Both ends stripe.
  Link(const Options& options, Transport atSender, Transport atReceiver);
  static std::unique_ptr<Link> connected(const Options& options);
  // `alter` gets the receiver's session before its channel does.
  void connect(const std::function<void(Session&)>& alter = {});

  // Sends the messages, as many at once as the channel takes, and returns what arrives.
  std::vector<Buffer> transfer(const std::vector<Buffer>& messages);

  const JobKey key = JobKey::generate();
  Network sending, receiving;
  std::unique_ptr<Listener> listener;
  Handle handle;
  std::optional<Relay> relay;
  std::unique_ptr<Sender> sender;
  std::unique_ptr<Receiver> receiver;
};

// Posts the buffer and tests it until it ends. Returns "no error" or the error's message.
std::string outcomeOf(Channel& channel, Buffer& buffer, uint32_t tag = kTag);

// How much a counter has grown since this was made.
class Growth {
 public:
  explicit Growth(Counter counter) : counter_(counter), start_(counted(counter)) {}
  uint64_t operator()() const { return counted(counter_) - start_; }

 private:
  Counter counter_;
  uint64_t start_;
};

}  // namespace hushring::testing
