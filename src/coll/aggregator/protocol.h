// What an aggregator and its clients say to each other. docs/reference/protocol.md is the specification.
#pragma once

#include "engine/reduce.h"
#include "net/connection/wire.h"
#include "net/transport/tcp/socket.h"

namespace hushring::aggregator {

// A total can leave only when the whole frame has come from everyone, so frames are short.
inline constexpr size_t kFrameBytes = 64 << 10;
inline constexpr size_t kMaxReasonBytes = 256;
inline constexpr uint32_t kMaxMembers = 4096;
inline constexpr ListenerId kListener{};

// Reads the admission key. An empty path gives a well-known key, so that an open aggregator uses the same protocol.
JobKey admissionKey(const std::string& path);
NoiseHandshake handshake(Role role, const JobKey& key);

// The payload of the first handshake message. A team is the members whose frames are combined with each other's.
struct JoinRequest {
  using Encoded = Hello::Encoded;
  using TeamId = std::array<uint8_t, 16>;

  TeamId team{};
  uint32_t members = 0, member = 0;
  std::chrono::milliseconds timeout{};

  Encoded encode() const;
  // Throws for a field that is out of range.
  static JoinRequest decode(const Encoded& bytes);
};

Header frameOfCodewords(DataType type, ReduceOp op, uint32_t tag, size_t bytes);
// How to combine a frame's codewords, without buffers. Throws unless it is a frame of codewords that makes sense.
Arithmetic combinationOf(const Header& frame);

// Frames both ways on one socket: a sealed header, then `bytes` as they are. No call blocks.
class FrameSocket {
 public:
  FrameSocket(std::unique_ptr<Socket> socket, const NoiseKeys& keys, Role role);

  Socket& socket() const { return *socket_; }
  int descriptor() const { return socket_->descriptor(); }
  const Address& peer() const { return socket_->peer(); }
  uint64_t framesReceived() const { return framesReceived_; }
  // After an error in receiving: whether the stream has ended, rather than held nonsense.
  bool broken() const { return broken_; }

  // Only while not sending. The body must last until it has gone.
  void send(const Header& header, const uint8_t* body = nullptr);
  bool sending() const { return outgoing_[0].iov_len + outgoing_[1].iov_len > 0; }
  // Returns whether all of the frame has gone.
  bool flush();
  // Sends an abort frame with the reason for closing, if that can be done without blocking.
  void sendAbort(std::string_view reason) noexcept;

  // The header of the frame that is arriving, or null until it is whole.
  const Header* arriving();
  // Reads more of that frame's body. Returns whether it is whole, which ends the frame.
  bool receive(uint8_t* body);

 private:
  size_t read(Bytes into);

  std::unique_ptr<Socket> socket_;
  HeaderStream out_, in_;
  std::array<uint8_t, kHeaderBytes> sealed_{}, unopened_{};
  std::array<iovec, 2> outgoing_{};  // what is left of the header and the body
  std::optional<Header> header_;
  size_t received_ = 0;  // of the header, and then of the body
  uint64_t framesReceived_ = 0;
  bool broken_ = false;
};

}  // namespace hushring::aggregator
