// Two handshakes of "The Noise Protocol Framework", revision 34, both with 25519, AESGCM and SHA256:
//
//   NNpsk0:  -> psk, e       KK:  -> e, es, ss      where each side knows the other's static key
//            <- e, ee             <- e, ee, se
#pragma once

#include "crypto/aead.h"
#include "crypto/primitives.h"

namespace hushring {

// What a message adds to its payload.
inline constexpr size_t kNoiseOverhead = sizeof(PublicKey) + kTagBytes;

struct NoiseKeys {
  Secret fromInitiator, fromResponder;
  Digest handshakeHash;  // not secret
};

enum class Role { kInitiator, kResponder };

// The initiator writes, then reads; the responder reads, then writes. After an error it must be dropped.
class NoiseHandshake {
 public:
  static NoiseHandshake nnPsk0(const Secret& presharedKey, ConstBytes prologue);
  static NoiseHandshake kk(Role role, const Secret& privateKey, const PublicKey& peer, ConstBytes prologue);

  // In both, the message is kNoiseOverhead bytes longer than the payload.
  void write(ConstBytes payload, Bytes message);
  void read(ConstBytes message, Bytes payload);

  // After both messages.
  NoiseKeys split() const;

 private:
  NoiseHandshake(std::string_view protocol, ConstBytes prologue);

  void mixHash(ConstBytes data);
  void mixKey(ConstBytes input);
  void mixKeyAndHash(ConstBytes input);
  void mixTokens(bool writing, const PublicKey& ephemeral);

  Secret chainingKey_, key_, ephemeral_, static_;
  Digest hash_{};
  PublicKey remoteEphemeral_{}, remoteStatic_{};
  bool pinned_ = false;  // KK
  unsigned messages_ = 0;
};

}  // namespace hushring
