#include "crypto/noise.h"

#include "base/error.h"

namespace hushring {
namespace {

constexpr std::string_view kProtocol = "Noise_NNpsk0_25519_AESGCM_SHA256";
static_assert(kProtocol.size() == sizeof(Digest), "a name of another length is padded or hashed");

// Each message mixes in a new key first, so the counter is always zero.
constexpr Nonce kFirstNonce{};

// Noise's HKDF is RFC 5869's, with the chaining key as salt and no info.
void derive(const Secret& chainingKey, ConstBytes input, std::initializer_list<Secret*> outputs) {
  SecretBytes<3 * sizeof(Secret)> stream;
  hkdfExpand(hkdfExtract(chainingKey, input), {}, stream);
  Reader reader(stream);
  for (Secret* output : outputs) reader.bytes(*output);
}

}  // namespace

NoiseHandshake::NoiseHandshake(const Secret& presharedKey, ConstBytes prologue) {
  Writer(hash_).bytes(asBytes(kProtocol));
  Writer(chainingKey_).bytes(hash_);
  mixHash(prologue);
  mixKeyAndHash(presharedKey);
}

void NoiseHandshake::write(ConstBytes payload, Bytes message) {
  fillRandom(ephemeral_);
  const PublicKey ours = x25519PublicKey(ephemeral_);
  Writer writer(message);
  writer.bytes(ours);
  mixEphemeral(ours);
  const Bytes sealed = writer.take(payload.size() + kTagBytes);
  Gcm::create(key_)->seal(kFirstNonce, hash_, payload, sealed.data(), &sealed[payload.size()]);
  mixHash(sealed);
}

void NoiseHandshake::read(ConstBytes message, Bytes payload) {
  Reader reader(message);
  reader.bytes(remoteEphemeral_);
  mixEphemeral(remoteEphemeral_);
  const ConstBytes sealed = reader.take(payload.size() + kTagBytes);
  if (!Gcm::create(key_)->open(kFirstNonce, hash_, sealed.first(payload.size()), payload.data(),
                               &sealed[payload.size()])) {
    wipe(payload.data(), payload.size());
    throw Error(Error::kAuthentication, "a handshake message failed authentication");
  }
  mixHash(sealed);
}

NoiseKeys NoiseHandshake::split() const {
  if (messages_ != 2) throw Error(Error::kInternal, "the handshake is not complete");
  NoiseKeys keys{.handshakeHash = hash_};
  derive(chainingKey_, {}, {&keys.fromInitiator, &keys.fromResponder});
  return keys;
}

void NoiseHandshake::mixHash(ConstBytes data) { hash_ = sha256({hash_, data}); }

void NoiseHandshake::mixKey(ConstBytes input) { derive(chainingKey_, input, {&chainingKey_, &key_}); }

void NoiseHandshake::mixKeyAndHash(ConstBytes input) {
  Secret forHash;
  derive(chainingKey_, input, {&chainingKey_, &forHash, &key_});
  mixHash(forHash);
}

// The token "e" as patterns with a pre-shared key treat it, and the "ee" that follows the second.
void NoiseHandshake::mixEphemeral(const PublicKey& key) {
  mixHash(key);
  mixKey(key);
  if (++messages_ == 2) mixKey(x25519(ephemeral_, remoteEphemeral_));
}

}  // namespace hushring
