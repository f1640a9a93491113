// What both ends of a channel over verbs share: how records lie in messages, and when to stop waiting for the fabric.
#pragma once

#include "base/awake_timer.h"
#include "net/channel/staging_pool.h"
#include "net/connection/session.h"

namespace hushring {

// A message of this size travels in its head, and any other in bodies.
inline bool travelsInHead(uint64_t messageBytes) { return messageBytes <= kMaxHeadText; }

// What `text` bytes of consecutive segments add to a record.
inline size_t recordBytes(bool masked, size_t text) { return masked ? text : text + segmentsIn(text) * kTagBytes; }
// Their size in a message. Sealed segments lie there as they do in staging, from the first one's tag on.
inline size_t messageBytes(bool masked, size_t text) {
  return masked || text == 0 ? text : text + segmentsIn(text) * kSlotTextOffset - kSlotTagOffset;
}

class VerbsLink {
 public:
  // `control` must outlive all calls of requireHope().
  VerbsLink(VerbsSocket& socket, const Control& control);

  QueuePairs* operator->() const { return queuePairs_.get(); }

  // Seals a header and sends it, with `rest` behind it.
  void send(const Header& header, Bytes rest = {});
  // Opens the header with which a short message begins.
  Header open(ConstBytes message);

  // For a caller that needs the fabric and cannot go on. Throws if the fabric has failed or does not answer, or if the
  // peer has left and a grace period for its last messages is over.
  void requireHope();

  // For a message whose size is not the one that its authenticated header gives.
  static Error changed();

 private:
  const std::unique_ptr<QueuePairs> queuePairs_;
  HeaderStream out_, in_;
  const Control& control_;
  uint64_t completions_ = 0;
  std::optional<Milliseconds> unansweredSince_;  // by the control's clock
  std::optional<AwakeTimer> sincePeerLeft_;
};

}  // namespace hushring
