#include "crypto/noise.h"

#include "base/error.h"

namespace hushring {
namespace {

// Each message mixes in a new key first, so the counter is always zero.
constexpr Nonce kFirstNonce{};

// Noise's HKDF is RFC 5869's, with the chaining key as salt and no info.
void derive(const Secret& chainingKey, ConstBytes input, std::initializer_list<Secret*> outputs) {
  SecretBytes<3 * Secret::size()> stream;
  hkdfExpand(hkdfExtract(chainingKey, input), {}, stream);
  Reader reader(stream);
  for (Secret* output : outputs) reader.bytes(*output);
}

}  // namespace

// Both names fit the hash's size, so they are padded with zeros rather than hashed.
NoiseHandshake::NoiseHandshake(std::string_view protocol, ConstBytes prologue) {
  Writer(hash_).bytes(asBytes(protocol));
  Writer(chainingKey_).bytes(hash_);
  mixHash(prologue);
}

NoiseHandshake NoiseHandshake::nnPsk0(const Secret& presharedKey, ConstBytes prologue) {
  NoiseHandshake handshake("Noise_NNpsk0_25519_AESGCM_SHA256", prologue);
  handshake.mixKeyAndHash(presharedKey);
  return handshake;
}

NoiseHandshake NoiseHandshake::kk(Role role, const Secret& privateKey, const PublicKey& peer, ConstBytes prologue) {
  NoiseHandshake handshake("Noise_KK_25519_AESGCM_SHA256", prologue);
  handshake.pinned_ = true;
  handshake.static_ = privateKey;
  handshake.remoteStatic_ = peer;
  const PublicKey ours = x25519PublicKey(privateKey);
  handshake.mixHash(role == Role::kInitiator ? ours : peer);
  handshake.mixHash(role == Role::kInitiator ? peer : ours);
  return handshake;
}

void NoiseHandshake::write(ConstBytes payload, Bytes message) {
  fillRandom(ephemeral_);
  const PublicKey ours = x25519PublicKey(ephemeral_);
  Writer writer(message);
  writer.bytes(ours);
  mixTokens(true, ours);
  const Bytes sealed = writer.take(payload.size() + kTagBytes);
  Aead::create(Cipher::kAes256Gcm, key_)->seal(kFirstNonce, hash_, payload, sealed.data(), &sealed[payload.size()]);
  mixHash(sealed);
}

void NoiseHandshake::read(ConstBytes message, Bytes payload) {
  Reader reader(message);
  reader.bytes(remoteEphemeral_);
  mixTokens(false, remoteEphemeral_);
  const ConstBytes sealed = reader.take(payload.size() + kTagBytes);
  if (!Aead::create(Cipher::kAes256Gcm, key_)
           ->open(kFirstNonce, hash_, sealed.first(payload.size()), payload.data(), &sealed[payload.size()])) {
    if (!payload.empty()) wipe(payload.data(), payload.size());  // an empty one may have no address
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

// From a message's "e" on. In KK both messages pair the writer's ephemeral key with the reader's static one.
void NoiseHandshake::mixTokens(bool writing, const PublicKey& ephemeral) {
  const bool first = ++messages_ == 1;
  mixHash(ephemeral);
  if (!pinned_) mixKey(ephemeral);                           // as patterns with a pre-shared key require
  if (!first) mixKey(x25519(ephemeral_, remoteEphemeral_));  // ee
  if (!pinned_) return;
  mixKey(writing ? x25519(ephemeral_, remoteStatic_) : x25519(static_, remoteEphemeral_));  // es, or se
  if (first) mixKey(x25519(static_, remoteStatic_));                                        // ss
}

}  // namespace hushring
