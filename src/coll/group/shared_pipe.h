// A pipe within a node: a ring of slots in the receiver's shared segment, with one writer and one reader.
#pragma once

#include "coll/group/gpu_memory.h"
#include "coll/group/pipe.h"
#include "net/ring.h"
#include "net/workspace.h"

namespace hushring {

class SharedPipe final : public Pipe {
 public:
  static constexpr size_t kSlots = 8, kSlotBytes = 128 << 10;
  static constexpr size_t kHeaderBytes = 64 << 10;  // a whole page on any machine
  static constexpr size_t kRingBytes = kHeaderBytes + kSlots * kSlotBytes;

  // `ring` starts as zeros. `gpu` is null without a device engine.
  SharedPipe(bool sending, uint32_t peer, std::shared_ptr<uint8_t> ring, Workspace& workspace, GpuMemory* gpu);
  ~SharedPipe() override { cancelCopies(); }

  bool post(const Message& message) override;
  std::optional<uint64_t> poll() override;
  void abort(const Error&) override { cancelCopies(); }
  Control* control() override { return nullptr; }
  bool waitsBlindly() override;

 private:
  struct Header;
  struct Copy {
    Engine* engine;
    std::optional<Engine::Ticket> ticket;  // none for an empty message
    bool endsMessage;
  };

  bool slotReady() const;
  bool startCopy();
  bool finishCopy();
  uint8_t* slot(bool forDevice);
  void cancelCopies() noexcept;

  const bool sending_;
  const uint32_t peer_;
  const std::shared_ptr<uint8_t> ring_;
  Header& header_;
  Workspace& workspace_;
  GpuMemory* const gpu_;
  std::shared_ptr<uint8_t> pinned_;

  Ring<Message, 32> messages_;
  size_t done_ = 0, begun_ = 0;  // how many of them have ended, and have had all their copies started
  uint64_t offset_ = 0;          // in the next one
  Ring<Copy, kSlots> copies_;
  uint64_t started_ = 0, finished_ = 0;  // slots
};

}  // namespace hushring
