// The one interface that a transport offers the record layer. It only ever sees ciphertext.
#pragma once

#include <sys/uio.h>

#include <span>

namespace hushring {

// Reliable, ordered bytes. No call blocks; one thread calls at a time, though not always the same one.
class Stream {
 public:
  virtual ~Stream() = default;

  // Both return how many bytes moved, which may be none. They throw once the stream has ended or broken.
  virtual size_t write(std::span<const iovec> parts) = 0;
  virtual size_t read(std::span<const iovec> parts) = 0;

  // Whether that call would now do something.
  virtual bool writable() = 0;
  virtual bool readable() = 0;
};

}  // namespace hushring
