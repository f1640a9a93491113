// A pipe within a node: a ring of records in the receiver's shared segment, with one writer and one reader.
#pragma once

#include "base/ring.h"
#include "coll/group/gpu_memory.h"
#include "coll/group/pipe.h"
#include "net/channel/workspace.h"

namespace hushring {

class SharedPipe final : public Pipe {
 public:
  // How many bytes a sender can be ahead by, labels included. For messages it is more than the two buffers of a TCP
  // connection hold by default, so that a send that needs no receiver between nodes needs none here. A collective's
  // receiver is never far behind, and a smaller ring stays in the cache.
  static constexpr size_t kMessageCapacity = 4608 << 10, kCollectiveCapacity = 1 << 20;
  static constexpr size_t kHeaderBytes = 64 << 10;  // a whole page on any machine
  static constexpr size_t kRingBytes = kHeaderBytes + kMessageCapacity;

  // `ring` starts as zeros. `gpu` is null without a device engine. Both ends give the same capacity.
  SharedPipe(bool sending, uint32_t peer, std::shared_ptr<uint8_t> ring, Workspace& workspace, GpuMemory* gpu,
             size_t capacity = kMessageCapacity);
  ~SharedPipe() override { cancelCopies(); }

  bool post(const Message& message) override;
  std::optional<uint64_t> poll() override;
  void abort(const Error&) override { cancelCopies(); }
  Control* control() override { return nullptr; }
  bool needsPeerMonitor() override;

 private:
  static constexpr size_t kMostCopies = 8;

  struct Header;
  struct Label;
  struct Copy {
    Engine* engine;
    std::optional<Engine::Ticket> ticket;  // none for an empty message
    Label* label;
    uint64_t end;  // of its record
    bool endsMessage;
  };

  Label& labelAt(size_t place) const;
  size_t nextPayloadBytes();
  bool nextRecordReady();
  bool startCopy();
  bool finishCopy();
  uint8_t* nextPayload(bool forDevice);
  void cancelCopies() noexcept;

  const bool sending_;
  const uint32_t peer_;
  const std::shared_ptr<uint8_t> ring_;
  Header& header_;
  const size_t capacity_;
  Workspace& workspace_;
  GpuMemory* const gpu_;
  std::shared_ptr<uint8_t> pinned_;

  Ring<Message, 32> messages_;
  size_t done_ = 0, begun_ = 0;  // messages that are done, and that have had all their copies started
  uint64_t offset_ = 0;          // in the first message that has copies left to start
  Ring<Copy, kMostCopies> copies_;
  size_t place_ = 0;  // of the next record in the ring
  // Positions count the bytes that have passed through the ring. They may wrap.
  uint64_t started_ = 0;
  uint64_t knownEmptied_ = 0;  // spares the sender a look at the receiver's cache line
};

}  // namespace hushring
