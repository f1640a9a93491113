// Noise_NNpsk0_25519_AESGCM_SHA256, after revision 34 of "The Noise Protocol Framework".
//   -> psk, e
//   <- e, ee
#pragma once

#include "crypto/gcm.h"
#include "crypto/primitives.h"

namespace hushring {

// What a message adds to its payload.
inline constexpr size_t kNoiseOverhead = sizeof(PublicKey) + kTagBytes;

struct NoiseKeys {
  Secret fromInitiator, fromResponder;
  Digest handshakeHash;  // not secret
};

// The initiator writes, then reads; the responder reads, then writes. After an error it must be dropped.
class NoiseHandshake {
 public:
  NoiseHandshake(const Secret& presharedKey, ConstBytes prologue);

  // In both, the message is kNoiseOverhead bytes longer than the payload.
  void write(ConstBytes payload, Bytes message);
  void read(ConstBytes message, Bytes payload);

  // After both messages.
  NoiseKeys split() const;

 private:
  void mixHash(ConstBytes data);
  void mixKey(ConstBytes input);
  void mixKeyAndHash(ConstBytes input);
  void mixEphemeral(const PublicKey& key);

  Secret chainingKey_, key_, ephemeral_;
  Digest hash_{};
  PublicKey remoteEphemeral_{};
  unsigned messages_ = 0;
};

}  // namespace hushring
