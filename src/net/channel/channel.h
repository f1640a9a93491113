// A one-way, sealed, pipelined stream of messages: what Sender and Receiver have in common.
#pragma once

#include <mutex>

#include "base/ring.h"
#include "base/thread.h"
#include "base/trace.h"
#include "net/channel/chunk_sizer.h"
#include "net/channel/payload_keys.h"
#include "net/channel/workspace.h"
#include "net/connection/session.h"

namespace hushring {

// Memory of the library's own that holds nothing but HEAR's ciphertext, and so the only kind that travels unsealed.
class MaskedMemory {
 public:
  virtual bool holds(ConstBytes bytes) const = 0;

 protected:
  ~MaskedMemory() = default;
};

// Memory that messages are sent from or received into. It must outlive them, or be withdrawn.
struct Region {
  bool onDevice = false;
  bool payload = true;  // false for the library's own messages, which the byte counters leave out
  // With it only headers are sealed, and the sockets read and write the message where it lies.
  const MaskedMemory* masked = nullptr;
  bool polled = true;  // as in Chunk

  RecordKind recordKind() const { return masked ? RecordKind::kMasked : RecordKind::kData; }
};

// No call blocks, and none allocates except at a change of key. A channel moves only inside its calls, which any
// thread may make. The first failure is final: from then on every call that needs the peer throws it.
class Channel {
 public:
  static constexpr size_t kMaxRequests = 32;

  struct Request {
    Channel* channel = nullptr;
    const Region* region = nullptr;
    uint8_t* data = nullptr;
    uint64_t bytes = 0;  // a receive's capacity, until its message is announced
    uint32_t tag = 0;
    enum { kFree, kActive, kDone } state = kFree;
  };

  virtual ~Channel() = default;

  // Does now, on this thread, what a transport would leave to the first message, and returns whether that is done. It
  // waits for the peer to do the same or to post a message. Only before the first post.
  bool setUp();

  // Queues a send or a receive; they pair up in order. Null means that the queue is full for now.
  Request* post(const Region& region, void* data, uint64_t bytes, uint32_t tag);
  // The message's size once the request is done, which ends the request.
  std::optional<uint64_t> test(Request& request);
  // Returns once nothing will touch the region. If a request still uses it, that fails the channel.
  void withdraw(const Region& region);

  // Returns once nothing will touch any request's memory, and fails the channel with this cause.
  void abort(const Error& cause);

  Control& control() { return *control_; }
  // From now on a pending request does not count as waiting for the peer, so silence is no error. See Control::await.
  void standBy() { standsBy_ = true; }

  // In a forked child the channel is its parent's, and must be neither used nor destroyed.
  bool inherited() const { return mark_.inherited(); }

 protected:
  static constexpr size_t kMaxPieces = 16;

  // Adjacent staging slots of one pool.
  struct Slots {
    std::array<StagingPool::StagingSlot, kMaxChunkSegments> numbers{};
    unsigned count = 0;
    bool onDevice = false;

    std::span<const StagingPool::StagingSlot> held() const { return std::span(numbers).first(count); }
  };

  // A chunk on its way through the pipeline.
  struct Piece {
    enum class Stage { kForEngine, kInEngine, kForSocket, kInSocket, kDone };

    Stage stage{};
    Chunk chunk;
    Header header;
    Region region;
    unsigned ways = 0, slotCount = 0;
    size_t dataLink = 0;
    uint64_t heads = 0, bodies = 0;  // over verbs: it has arrived once so many of each are acknowledged
    PayloadKeys::Epoch* epoch = nullptr;
    Engine::Ticket ticket = 0;
    TraceRange trace;

    std::span<const StagingPool::StagingSlot> stagingSlots() const {
      return std::span(chunk.stagingSlots).first(slotCount);
    }
  };

  // It leaves the session's data sockets to the subclass. Without any, it is over verbs.
  Channel(Engine::Operation operation, Session& session, Workspace& workspace, const Profile& profile,
          const LinkCost& link);

  // The message that is being cut into pieces, if there is one.
  Request* current() { return uncut(0); }
  // The one that comes so many after it.
  Request* uncut(uint64_t ahead) { return ahead < requests_.size() - cut_ ? &requests_[cut_ + ahead] : nullptr; }
  // Where the next piece begins.
  uint64_t messageNumber() const { return message_; }
  uint64_t segmentNumber() const { return offset_ / kSegmentBytes; }
  uint64_t bytesLeft() { return requests_[cut_].bytes - offset_; }
  bool atMessageStart() const { return offset_ == 0; }
  Cut chooseCut();

  // Cuts up to `segments` off the current message and spends their nonces. Null if there is no room for now. Only a
  // whole record is staged on the device, since the CPU cannot put one together there.
  Piece* cutPiece(unsigned segments, unsigned ways, bool wholeRecord = true);
  // The same, into slots that were taken before. There must be room for a piece.
  Piece& addPiece(const Slots& slots, unsigned segments, unsigned ways);

  bool stagesOnDevice(const Region& region) const { return region.onDevice && deviceSlots_ && reachesDevice(); }
  // All of them or none.
  Slots takeDeviceSlots(unsigned segments, StagingPool::Claim claim);
  Slots takeHostSlots(unsigned segments, unsigned least, StagingPool::Claim claim);
  void giveSlots(std::span<const StagingPool::StagingSlot> slots, bool onDevice) noexcept {
    (onDevice && deviceSlots_ ? *deviceSlots_ : stagingSlots_).give(slots);
  }
  const StagingPool& poolOf(bool onDevice) const { return onDevice ? workspace_.devicePool->pool : workspace_.pool; }

  // Moves a piece from kForEngine on. Returns whether the engine has finished it.
  bool runEngine(Piece& piece);
  // Ends the oldest pieces that are done, and the requests that they complete.
  bool retire();
  // For a subclass's destructor: the peer must hear of the close before it sees the data sockets end.
  void close() noexcept {
    control_.reset();
    halt();
  }

  // Runs a call on a data link, and replaces a socket error with the cause that the control socket knows.
  template <class Call>
  auto onSocket(Call call) {
    try {
      return call();
    } catch (const Error& error) {
      if (error.kind() != Error::kRemote) throw;
      throw control_->explain(error);
    }
  }

  Control::Handle control_;
  Workspace& workspace_;
  PayloadKeys keys_;
  Ring<Piece, kMaxPieces> pieces_;

 private:
  struct HaltOnExit;

  // One pass over the pipeline. Returns whether another might get further.
  virtual bool advance() = 0;
  // Returns false if the transport may still write to the staging slots of pieces in stage kInSocket.
  virtual bool stopDataLinks() noexcept = 0;
  // Whether the transport has registered the workspace's device pool.
  virtual bool reachesDevice() const;

  void progress();
  void countMessage(uint64_t bytes);
  // Stops all work and gives back what it held.
  void halt() noexcept;
  void requireUsable() const;
  void requireRunning();
  Engine& engineOf(const Piece& piece) { return piece.region.onDevice ? *workspace_.device : workspace_.host; }

  PeerTraffic& peer_;
  uint64_t sendingSince_ = 0;  // in nanoseconds, while a send is pending
  const Engine::Operation operation_;
  const bool overVerbs_;  // which needs full records, and slots even for masked ones
  const ForkMark mark_;
  const ChunkSizer hostChunkSizer_, deviceChunkSizer_;
  std::vector<Stream*> streams_;  // the data links own them
  bool halted_ = false, standsBy_ = false;
  std::mutex mutex_;
  StagingPool::Account stagingSlots_;
  std::optional<StagingPool::Account> deviceSlots_;
  Ring<Request, kMaxRequests> requests_;  // those that are not yet done
  size_t cut_ = 0;                        // how many of them are wholly cut
  uint64_t message_ = 0, offset_ = 0;     // where the next piece begins
};

}  // namespace hushring
