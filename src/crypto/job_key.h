// A key file's 32 random bytes, stored as one line of base64: a job's shared key, or one party's private key.
#pragma once

#include <string>

#include "base/file.h"
#include "base/settings.h"
#include "crypto/primitives.h"

namespace hushring {

using Fingerprint = std::array<uint8_t, 8>;

// No error message holds any part of a key.
class JobKey {
 public:
  static JobKey generate();
  // `source` names where the text came from.
  static JobKey parse(ConstBytes text, std::string_view source);
  // As a KMS gives it: 32 raw bytes, 64 hex digits, or base64.
  static JobKey import(ConstBytes given, std::string_view source);
  // Reads once, so a pipe will do. Refuses a file that others may write, and warns if they may read it.
  static JobKey read(const std::string& path);
  // From HUSHRING_KEY_FILE or HUSHRING_KEY; exactly one must be set. A key from a pipe stays in a memory file, where
  // later calls find it, even those of another of Hushring's libraries.
  static JobKey fromSettings(const Settings& settings);

  // Base64 and a line feed.
  SecretBytes<45> line() const;
  // Creates the file with mode 0600, and refuses to replace one.
  void write(const std::string& path) const;
  // A key file with no path, which cannot be changed and closes on exec. /proc shows `name`.
  Descriptor inMemoryFile(const std::string& name) const;

  const Secret& secret() const { return secret_; }
  // A public identifier that tells keys apart and reveals nothing about them.
  Fingerprint fingerprint() const;

  // The X25519 private key that is derived from this key, for a party of its own.
  Secret privateKey() const;
  PublicKey publicKey() const { return x25519PublicKey(privateKey()); }

 private:
  JobKey() = default;

  Secret secret_;
};

// "x25519:" and base64. The prefix keeps a private key from passing for a public one.
std::string formatPublicKey(const PublicKey& key);
PublicKey parsePublicKey(std::string_view text, std::string_view source);

}  // namespace hushring
