#include "base/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cstdio>

#include "base/error.h"
#include "base/write_signals.h"

namespace hushring {
namespace {

void writeFile(const std::string& path, int flags, std::string_view contents, const std::string& shownAs) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666));
  if (!file) throw Error(Error::kSystem, "cannot write ", shownAs, ": ", describeErrno());
  const WriteSignalsDropped dropped;
  writeAll(file, asBytes(contents), shownAs);
}

}  // namespace

std::string describeFailure(const std::string& path, int number) {
  // The path may be a key that was given by mistake, so only the part that exists on disk is shown unfiltered.
  if (access(path.c_str(), F_OK) == 0) return concat(path, ": ", describeErrno(number));
  size_t known = 0;
  for (size_t slash = 0; (slash = path.find('/', slash)) != std::string::npos; known = slash) {
    if (access(path.substr(0, ++slash).c_str(), F_OK) != 0) break;
  }
  return concat(path.substr(0, known), withoutKeys(path.substr(known)), ": ", describeErrno(number));
}

Descriptor openForReading(const std::string& path) {
  Descriptor file(TEMP_FAILURE_RETRY(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
  if (!file) throw Error(Error::kUsage, "cannot open ", describeFailure(path));
  return file;
}

size_t readAll(const Descriptor& file, Bytes into, const std::string& path) {
  size_t total = 0;
  while (total < into.size()) {
    const ssize_t got = TEMP_FAILURE_RETRY(read(file.get(), &into[total], into.size() - total));
    if (got < 0) throw Error(Error::kUsage, "cannot read ", path, ": ", describeErrno());
    if (got == 0) break;
    total += got;
  }
  return total;
}

void writeAll(const Descriptor& file, ConstBytes bytes, const std::string& path) {
  while (!bytes.empty()) {
    const ssize_t put = TEMP_FAILURE_RETRY(write(file.get(), bytes.data(), bytes.size()));
    if (put < 0) throw Error(Error::kSystem, "cannot write ", path, ": ", describeErrno());
    bytes = bytes.subspan(put);
  }
}

std::string readFile(const std::string& path, size_t limit) {
  std::string text(limit + 1, '\0');
  text.resize(readAll(openForReading(path), {reinterpret_cast<uint8_t*>(text.data()), text.size()}, path));
  if (text.size() > limit) throw Error(Error::kUsage, path, " is larger than ", limit, " bytes");
  return text;
}

std::optional<std::string> readSystemFile(const std::string& path) {
  try {
    return std::string(trim(readFile(path, 64 << 10)));
  } catch (const Error&) {
    return std::nullopt;
  }
}

void replaceFile(const std::string& path, std::string_view contents) {
  struct stat status{};
  // A link, a pipe or /dev/stdout is written through, since a rename would replace it.
  if (lstat(path.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
    return writeFile(path, O_TRUNC | O_NONBLOCK, contents, path);
  }
  const std::string draft = concat(path, '.', getpid(), ".tmp");
  try {
    writeFile(draft, O_TRUNC | O_NOFOLLOW, contents, path);
    if (std::rename(draft.c_str(), path.c_str()) != 0) {
      throw Error(Error::kSystem, "cannot replace ", path, ": ", describeErrno());
    }
  } catch (const Error&) {
    unlink(draft.c_str());
    throw;
  }
}

}  // namespace hushring
