// One data socket, and the bytes that are on their way through it.
#pragma once

#include <exception>

#include "base/thread_pool.h"
#include "engine/engine.h"
#include "net/channel/staging_pool.h"
#include "net/connection/session.h"

namespace hushring {

// Its owner begins a transfer and then calls pump() until that reports the end. Large transfers run on the thread pool,
// so that the copies into and out of the kernel do not all fall to one thread.
class DataLink : private Task {
 public:
  DataLink(const DataLink&) = delete;
  DataLink& operator=(const DataLink&) = delete;

  // Whether the transfer is complete. Throws if the socket has broken.
  [[nodiscard]] bool pump();
  // Returns once no helper works on this data link.
  void stop() noexcept { threadPool_.withdraw(*this); }
  // Stops permanently. Returns false if the transport may still write to the transfer's staging slots.
  bool abandon() noexcept {
    stop();
    return socket_.stream->abandon();
  }
  // Whether the transport has taken over the transfer, and will report its outcome itself.
  bool handedOver() const { return socket_.stream->held() > 0; }

  bool idle() const { return finished() && missing_ == 0 && !error_; }
  // The bytes that the transport has accepted, or has delivered for records that have begun. It is updated only while
  // no helper is working on this link.
  uint64_t bytesMoved() const { return settledBytes_; }

 protected:
  DataLink(DataSocket socket, ThreadPool& threadPool) : socket_(std::move(socket)), threadPool_(threadPool) {}
  ~DataLink() = default;

  void clear();
  void add(uint8_t* bytes, size_t count);
  void add(RecordKind kind, const Chunk& chunk, const StagingPool& pool);
  std::span<const iovec> remaining() const { return std::span(parts_).subspan(first_, count_ - first_); }
  // Drops bytes from the front of the transfer.
  void skip(size_t bytes);

  DataSocket socket_;
  size_t missing_ = 0;
  uint64_t bytesMoved_ = 0, settledBytes_ = 0;
  // A header or the read-ahead, and a chunk's segments.
  std::array<iovec, 1 + kMaxChunkSegments> parts_{};
  size_t first_ = 0, count_ = 0;

 private:
  // One call to the socket. Returns whether it moved anything.
  virtual bool step() = 0;
  virtual bool ready() = 0;
  void runPart(unsigned) noexcept override;

  ThreadPool& threadPool_;
  bool blocked_ = false;
  std::exception_ptr error_;
};

class SendLink final : public DataLink {
 public:
  SendLink(DataSocket socket, ThreadPool& threadPool) : DataLink(std::move(socket), threadPool) {}

  // Seals the header, which fixes the record's place in this socket's order.
  void begin(const Header& header, const Chunk& chunk, const StagingPool& pool);

 private:
  bool step() override;
  bool ready() override { return socket_.stream->writable(); }

  std::array<uint8_t, kHeaderBytes> header_{};
};

class ReceiveLink final : public DataLink {
 public:
  ReceiveLink(DataSocket socket, ThreadPool& threadPool) : DataLink(std::move(socket), threadPool) {}

  // Only between transfers. Returns whether a whole header has arrived.
  [[nodiscard]] bool awaitHeader();
  Header takeHeader();
  // Only between transfers: what has been read beyond the last record.
  size_t bytesAhead() const { return aheadEnd_ - aheadBegin_; }
  void begin(RecordKind kind, const Chunk& chunk, const StagingPool& pool);

 private:
  bool step() override;
  bool ready() override { return socket_.stream->readable(); }

  // Every read asks for this much more, so that a small record, or the next header, costs no system call of its own.
  std::array<uint8_t, 4096> ahead_{};
  size_t aheadBegin_ = 0, aheadEnd_ = 0;
};

}  // namespace hushring
