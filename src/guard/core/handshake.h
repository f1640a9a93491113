// Both ends of a guarded connection's handshake, apart from any socket. docs/reference/protocol.md is the
// specification.
#pragma once

#include <utility>
#include <vector>

#include "crypto/job_key.h"
#include "crypto/noise.h"
#include "guard/core/records.h"
#include "net/transport/tcp/address.h"

namespace hushring::guard {

// The byte after the magic and the version in each of the listener's answers. It is not authenticated.
enum class Answer : uint8_t { kContinue = 1, kBadHandshake = 3, kOtherVersion = 4, kBusy = 5, kClosed = 6 };

std::vector<uint8_t> encodeAnswer(Answer answer, ConstBytes body = {});

// What each end says inside its Noise message.
struct Hello {
  Address listener;         // as the caller dialled it, or as the listener was reached
  bool anyAddress = false;  // the two may differ, if both ends say so
  std::string job;
};

// The caller reads into space(), reports it with take(), and sends output() whenever that is not empty. Once take() has
// thrown an Error, only output() may be used.
class Handshake {
 public:
  Handshake(Role role, const JobKey& key, Hello own, uint64_t rekeyBytes);

  Bytes space() { return Bytes(input_).subspan(received_); }
  void take(size_t bytes);
  std::vector<uint8_t> output() { return std::exchange(output_, {}); }

  // Whether the peer has sent anything.
  bool heard() const { return received_ > 0 || streams_; }
  // Whether its Noise message was authentic. For a listener, that may be a replay.
  bool keyed() const { return streams_.has_value(); }
  // For the caller: kBusy or kClosed, if the listener has ended the handshake so.
  std::optional<Answer> turnedAway() const { return turnedAway_; }

  // Once this holds, the listener's output() tells the caller that the connection is queued.
  bool done() const { return done_; }
  Streams finish() &&;

 private:
  bool checkPreamble();
  void readHello(ConstBytes message);
  void readJoin(Bytes record);
  std::vector<uint8_t> writeHello();
  std::vector<uint8_t> writeJoin();
  void expect(size_t bodyBytes, bool preamble);
  NoiseHandshake& noise();
  Streams& streams();

  Role role_;
  Hello own_;
  uint64_t rekeyBytes_;
  std::optional<NoiseHandshake> noise_;
  const JobKey& key_;
  std::optional<Streams> streams_;
  std::vector<uint8_t> input_, output_;
  size_t received_ = 0, preambleBytes_ = 0;
  std::optional<Answer> turnedAway_;
  bool done_ = false;
};

// The advice for a peer that does not speak the guard's protocol.
inline constexpr std::string_view kUnguardedFix =
    "Start every process of the job with `hushring run`, or call hushring.enable() in it first";

}  // namespace hushring::guard
