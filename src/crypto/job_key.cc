#include "crypto/job_key.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"

namespace hushring {
namespace {

constexpr size_t kDigits = 43;  // and one '='
constexpr size_t kMaxFileBytes = 4096;
constexpr std::string_view kPublicPrefix = "x25519:";
constexpr std::string_view kAdvice = "; `hushring keygen FILE` makes a key";

// Base64 by arithmetic, since a table would be indexed by the key. libgcrypt has none before 1.11.
constexpr struct {
  int first, last, value;
} kRuns[] = {{'A', 'Z', 0}, {'a', 'z', 26}, {'0', '9', 52}, {'+', '+', 62}, {'/', '/', 63}};

int maskIfWithin(int x, int first, int last) { return ((first - 1 - x) & (x - last - 1)) >> 31; }

// Negative for a character that is no digit.
int digitValue(int character) {
  int value = -1;
  for (const auto& run : kRuns)
    value += maskIfWithin(character, run.first, run.last) & (character - run.first + run.value + 1);
  return value;
}

uint8_t digitCharacter(int value) {
  int character = 0;
  for (const auto& run : kRuns) {
    character |= maskIfWithin(value, run.value, run.value + run.last - run.first) & (value - run.value + run.first);
  }
  return character;
}

SecretBytes<45> encode(ConstBytes key) {
  SecretBytes<45> line;
  for (size_t i = 0; i < kDigits; ++i) {
    const size_t byte = i * 6 / 8;
    const int pair = key[byte] << 8 | (byte + 1 < key.size() ? key[byte + 1] : 0);
    line[i] = digitCharacter(pair >> (10 - i * 6 % 8) & 63);
  }
  line[kDigits] = '=';
  line[kDigits + 1] = '\n';
  return line;
}

// Windows editors put a byte order mark first, and PowerShell's `>` writes UTF-16.
std::string_view toAscii(ConstBytes text, Bytes scratch) {
  if (asText(text).starts_with("\xEF\xBB\xBF")) return asText(text.subspan(3));
  const bool little = asText(text).starts_with("\xFF\xFE");
  if (!(little || asText(text).starts_with("\xFE\xFF")) || text.size() % 2 != 0) return asText(text);
  const size_t count = text.size() / 2 - 1;
  for (size_t i = 0; i < count; ++i) scratch[i] = text[2 * i + 2 + little] ? 0xFF : text[2 * i + 3 - little];
  return asText(scratch.first(count));
}

// Anyone who can write the file can plant a key that they know. Unlinked files, such as a memfd, are exempt.
void requireWritableByOwnerAlone(const struct stat& status, const std::string& path) {
  const bool named = (S_ISREG(status.st_mode) || S_ISFIFO(status.st_mode)) && status.st_nlink > 0;
  if (!named || !(status.st_mode & (S_IWGRP | S_IWOTH))) return;
  throw Error(Error::kUsage, "other users can write the key file ", path,
              "; if you trust its contents, run `chmod 600 ", path, '`');
}

// Excludes the other threads of this process. Hushring's libraries share no mutex, so it locks the process's own folder
// of descriptors.
class ProcessLock {
 public:
  ProcessLock() { TEMP_FAILURE_RETRY(flock(folder_.get(), LOCK_EX)); }
  ProcessLock(const ProcessLock&) = delete;
  ~ProcessLock() { flock(folder_.get(), LOCK_UN); }  // closing would not do while a forked child has the descriptor

 private:
  const Descriptor folder_{open("/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
};

// The path of this process's memory file whose name begins so, or empty.
std::string findMemoryFile(const std::string& start) {
  namespace fs = std::filesystem;
  std::error_code failure, ignored;
  for (fs::directory_iterator each("/proc/self/fd", failure), end; !failure && each != end; each.increment(failure)) {
    if (fs::read_symlink(*each, ignored).native().starts_with("/memfd:" + start)) return each->path();
  }
  return {};
}

// The memory file is named after the pipe's path and inode. The path alone counts once the pipe has been removed.
JobKey readOncePerProcess(const std::string& path) {
  struct stat status{};
  const bool exists = stat(path.c_str(), &status) == 0;
  if (exists && S_ISREG(status.st_mode)) return JobKey::read(path);
  std::string name = concat("hushring-key-", hex(sha256({asBytes(path)})), '-');
  if (exists) name += concat(status.st_ino, '-');
  const ProcessLock lock;
  if (const std::string kept = findMemoryFile(name); !kept.empty()) return JobKey::read(kept);
  const JobKey key = JobKey::read(path);
  // The duplicate stays open for the life of the process.
  if (fcntl(key.inMemoryFile(name).get(), F_DUPFD_CLOEXEC, STDERR_FILENO + 1) < 0) {
    throw Error(Error::kSystem, "cannot keep the key in memory: ", describeErrno());
  }
  return key;
}

}  // namespace

JobKey JobKey::generate() {
  JobKey key;
  fillRandom(key.secret_);
  return key;
}

JobKey JobKey::parse(ConstBytes text, std::string_view source) {
  const auto refuse = [&](const auto&... why) { return Error(Error::kUsage, source, ' ', why..., kAdvice); };
  if (text.size() > kMaxFileBytes) throw refuse("is far too long for a key");
  SecretBytes<kMaxFileBytes / 2> scratch;
  std::string_view digits = trim(toAscii(text, scratch));
  if (digits.empty()) throw refuse("is empty");
  if (digits.starts_with(kPublicPrefix)) throw refuse("holds a public key, not a secret one");
  if (digits.find_first_of("\r\n") != std::string_view::npos) throw refuse("has more than one line, and a key is one");
  const size_t length = digits.size();
  if (digits.back() == '=') digits.remove_suffix(1);
  for (size_t i = 0; i < digits.size(); ++i) {
    const bool padding = digits.find_first_not_of('=', i) == std::string_view::npos && digits.size() != kDigits;
    if (digitValue(digits[i]) < 0 && !padding) throw refuse("is malformed: character ", i + 1, " is not base64");
  }
  if (length != kDigits + 1 || digits.size() != kDigits) {
    throw refuse(length <= kDigits ? "is too short" : "is too long", ": it has ", length,
                 " characters, and a key is 32 bytes as 44 characters of base64 that end in '='");
  }

  JobKey key;
  unsigned bits = 0, held = 0, next = 0;
  for (const char digit : digits) {
    bits = bits << 6 | digitValue(digit);
    held += 6;
    if (held < 8) continue;
    held -= 8;
    key.secret_[next++] = bits >> held;
  }
  if (bits & 3) throw refuse("is malformed: no key has that digit before its '='");
  if (equalInConstantTime(key.secret_, Secret())) throw refuse("is all zeros, which is no secret");
  return key;
}

JobKey JobKey::import(ConstBytes given, std::string_view source) {
  const auto refuse = [&](const auto&... why) { return Error(Error::kUsage, source, ' ', why...); };
  SecretBytes<kMaxFileBytes / 2> scratch;
  const std::string_view text = trim(toAscii(given.first(std::min(given.size(), kMaxFileBytes)), scratch));
  const bool isText = std::ranges::all_of(text, [](char c) { return c >= ' ' && c <= '~'; });
  JobKey key;
  // 32 random bytes are all printable once in 10^13 times. Such input is a password, or 16 bytes in hex.
  if (given.size() == key.secret_.size() && !isText) {
    std::ranges::copy(given, key.secret_.begin());
  } else if (text.size() == 2 * key.secret_.size() && isText) {
    for (size_t i = 0; i < key.secret_.size(); ++i) {
      const char *const first = &text[2 * i], *const last = first + 2;
      if (std::from_chars(first, last, key.secret_[i], 16).ptr != last)
        throw refuse("has 64 characters that are not hex");
    }
  } else if (text.size() == kDigits + 1 && isText) {
    return parse(given, source);
  } else {
    throw refuse("has ", isText ? text.size() : given.size(), isText ? " characters of text" : " bytes",
                 ", and a key is 32 raw bytes, 64 hex digits or 44 characters of base64");
  }
  if (equalInConstantTime(key.secret_, Secret())) throw refuse("is all zeros, which is no secret");
  return key;
}

JobKey JobKey::read(const std::string& path) {
  const Descriptor file(TEMP_FAILURE_RETRY(open(path.c_str(), O_RDONLY | O_CLOEXEC)));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) {
    const std::string failure = describeFailure(path);
    throw Error(Error::kUsage, "cannot open the key file ", failure,
                failure.find(kHiddenKey) == std::string::npos ? kAdvice : "; a key itself goes in HUSHRING_KEY");
  }
  requireWritableByOwnerAlone(status, path);
  const std::string source = "the key file " + path;
  SecretBytes<kMaxFileBytes + 1> text;
  const JobKey key = parse(ConstBytes(text).first(readAll(file, text, source)), source);
  // Root hands a key to another user through its group, as Kubernetes does with fsGroup.
  const mode_t othersRead = status.st_uid == 0 && geteuid() != 0 ? S_IROTH : S_IRGRP | S_IROTH;
  if (S_ISREG(status.st_mode) && status.st_nlink > 0 && (status.st_mode & othersRead)) {
    logWarning("other users can read ", source, "; run `chmod 600 ", path, '`');
  }
  return key;
}

JobKey JobKey::fromSettings(const Settings& settings) {
  if (settings.keyInEnvironment && !settings.keyFile.empty()) {
    throw Error(Error::kUsage, "both HUSHRING_KEY and HUSHRING_KEY_FILE are set; unset one");
  }
  if (settings.keyInEnvironment) return parse(asBytes(environmentValue("HUSHRING_KEY")), "HUSHRING_KEY");
  if (settings.keyFile.empty()) throw Error(Error::kUsage, "no key: set HUSHRING_KEY_FILE or HUSHRING_KEY", kAdvice);
  return readOncePerProcess(settings.keyFile);
}

SecretBytes<45> JobKey::line() const { return encode(secret_); }

void JobKey::write(const std::string& path) const {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file && errno == EEXIST) throw Error(Error::kUsage, path, " exists, and a key file is never overwritten");
  if (!file) throw Error(Error::kSystem, "cannot create ", describeFailure(path));
  try {
    writeAll(file, line(), path);
    if (fsync(file.get()) != 0) throw Error(Error::kSystem, "cannot write ", path, ": ", describeErrno());
  } catch (const Error&) {
    unlink(path.c_str());
    throw;
  }
}

Descriptor JobKey::inMemoryFile(const std::string& name) const {
  Descriptor file(memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const auto refuse = [] { return Error(Error::kSystem, "cannot keep the key in memory: ", describeErrno()); };
  if (!file || fchmod(file.get(), S_IRUSR) != 0) throw refuse();
  writeAll(file, line(), "the key to memory");
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) != 0) throw refuse();
  return file;
}

Fingerprint JobKey::fingerprint() const {
  Fingerprint fingerprint;
  hkdfExpand(secret_, asBytes("hushring fingerprint"), fingerprint);
  return fingerprint;
}

Secret JobKey::privateKey() const {
  Secret key;
  hkdfExpand(secret_, asBytes("hushring party key"), key);
  return key;
}

std::string formatPublicKey(const PublicKey& key) { return concat(kPublicPrefix, trim(asText(encode(key)))); }

PublicKey parsePublicKey(std::string_view text, std::string_view source) {
  text = trim(text);
  try {
    if (text.starts_with(kPublicPrefix)) {
      PublicKey key;
      Writer(key).bytes(JobKey::parse(asBytes(text.substr(kPublicPrefix.size())), "").secret());
      return key;
    }
  } catch (const Error&) {
    throw Error(Error::kUsage, source, " is garbled; `hushring pubkey FILE` prints one");
  }
  throw Error(Error::kUsage, source, " does not begin with \"", kPublicPrefix, "\"; `hushring pubkey FILE` prints one");
}

}  // namespace hushring
