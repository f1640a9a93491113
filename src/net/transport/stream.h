// The one interface that a transport offers the record layer. It only ever sees ciphertext.
#pragma once

#include <sys/uio.h>

#include <span>

#include "base/bytes.h"

namespace hushring {

struct DeviceStaging;

// Reliable, ordered bytes. No call blocks; one thread calls at a time, though not always the same one.
class Stream {
 public:
  virtual ~Stream() = default;

  // Both return how many bytes moved, which may be none. They throw once the stream has ended or broken. A stream may
  // work on the parts between calls, so each call must offer again what the last did not report as moved.
  virtual size_t write(std::span<const iovec> parts) = 0;
  virtual size_t read(std::span<const iovec> parts) = 0;

  // Whether that call would now do something.
  virtual bool writable() = 0;
  virtual bool readable() = 0;

  // The rest is for streams that move bytes where they lie.

  // Whether the calls above copy the bytes, and so take long enough to be worth another thread.
  virtual bool copies() const { return true; }
  // Names the memory that most parts will lie in. It outlives the network.
  virtual void attach(Bytes /*staging*/) {}
  // Offers a GPU's staging too. Once reachesDevice(), the segments of a long record may lie there, all or none.
  virtual void attachDevice(const DeviceStaging& /*staging*/) {}
  virtual bool reachesDevice() const { return false; }
  // Connects and registers now, rather than in the first transfers. Returns whether that is done. The peer must call it
  // too.
  virtual bool setUp() { return true; }
  // How many bytes a write has taken on and not yet reported as moved.
  virtual size_t held() const { return 0; }
  // Cancels any transfer for good, within a bounded time. Returns false if its staging slots may still be written to.
  virtual bool abandon() noexcept { return true; }
};

}  // namespace hushring
