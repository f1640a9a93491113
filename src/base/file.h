// File descriptors and small files.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <optional>
#include <string>
#include <utility>

#include "base/bytes.h"

namespace hushring {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

// "PATH: CAUSE" for a path that could not be opened. Parts that look like a key are hidden.
std::string describeFailure(const std::string& path, int number = errno);

Descriptor openForReading(const std::string& path);
// Reads until the end or until `into` is full, and returns the count. `path` is for the error message.
size_t readAll(const Descriptor& file, Bytes into, const std::string& path);
void writeAll(const Descriptor& file, ConstBytes bytes, const std::string& path);

// Refuses a file of more than `limit` bytes.
std::string readFile(const std::string& path, size_t limit);
// For /proc and /sys: the trimmed contents, or nothing if they cannot be read.
std::optional<std::string> readSystemFile(const std::string& path);

// Readers of a regular file see the old contents or the new, never a part.
void replaceFile(const std::string& path, std::string_view contents);

}  // namespace hushring
