// Small things that the host tests share.
#pragma once

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>
#include <mutex>
#include <random>

#include "base/error.h"
#include "base/log.h"

namespace hushring::testing {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

// The message of the Error that `body` throws.
template <class Body>
std::string errorOf(Body body) {
  try {
    body();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

inline std::vector<uint8_t> randomBytes(size_t count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<uint8_t> bytes(count + 8);
  for (size_t i = 0; i < count; i += 8) {
    const uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(count);
  return bytes;
}

class CapturedLog {
 public:
  CapturedLog() {
    take();
    setLogSink([](LogLevel, const char* message) noexcept {
      const std::lock_guard lock(mutex_);
      text_.append(message).push_back('\n');
    });
  }
  ~CapturedLog() { setLogSink(nullptr); }

  std::string take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(text_, {});
  }

 private:
  static inline std::mutex mutex_;
  static inline std::string text_;
};

class Folder {
 public:
  Folder() : path_(std::filesystem::temp_directory_path() / "hushring-XXXXXX") {
    if (!mkdtemp(path_.data())) throw Error(Error::kSystem, "mkdtemp: ", describeErrno());
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

  std::string write(const std::string& name, std::string_view contents) const {
    const std::filesystem::path file = path_ + '/' + name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << contents;
    std::filesystem::permissions(file, std::filesystem::perms::owner_read | std::filesystem::perms::owner_write);
    return file;
  }

 private:
  std::string path_;
};

}  // namespace hushring::testing
