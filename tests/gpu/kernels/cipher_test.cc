// The kernel's arithmetic. Those of AES run once for each form of GHASH.
#include <gcrypt.h>

#include <numeric>
#include <set>

#include "gpu/kernels/rig.h"
#include "harness/native/vectors.h"
#include "kernels/device/worker.h"

namespace hushring::testing {
namespace {

TEST(CipherForm, IsTheOneThatWasAskedFor) {
  const std::string_view expected = environmentValue("EXPECTED_GHASH");
  if (expected.empty()) GTEST_SKIP() << "ctest sets EXPECTED_GHASH";
  EXPECT_EQ(ghashForm(), expected);
}

TEST(CipherForm, PassesTheSelfTestInTheSmallestPool) {
  Rig rig(4);
  EXPECT_NO_THROW(rig.engine.selfTest());
  EXPECT_TRUE(rig.engine.activity().idle());
}

class Ciphers : public ::testing::TestWithParam<Cipher> {
 protected:
  // With message and position 0, the nonce is the IV.
  std::unique_ptr<Engine::Key> prepare(const Buffer& material, const Buffer& iv) {
    TrafficKey key;
    key.cipher = GetParam();
    std::ranges::copy(material, key.material.begin());
    std::ranges::copy(iv, key.iv.begin());
    return rig_.engine.prepare(key);
  }

  // In scattered staging slots, and anywhere in any message.
  Chunk randomChunk(size_t bytes) {
    std::array<uint16_t, 32> stagingSlots;
    std::iota(stagingSlots.begin(), stagingSlots.end(), 0);
    std::shuffle(stagingSlots.begin(), stagingSlots.end(), random_);
    Chunk chunk = chunkOf(nullptr, bytes, 0, random_());
    std::copy_n(stagingSlots.begin(), kMaxChunkSegments, chunk.stagingSlots.begin());
    chunk.firstSegment = random_() % (kLastSegmentBit - kMaxChunkSegments);
    chunk.endsMessage = random_() % 2;
    return chunk;
  }

  // The kernel must seal to the very bytes that each library does, which it then opens.
  void checkBothWays(size_t bytes, size_t offset, unsigned ways) {
    SCOPED_TRACE(concat(bytes, " bytes at offset ", offset, " in ", ways, " ways"));
    const Buffer plain = randomBytes(random_, bytes);
    Chunk chunk = randomChunk(bytes);
    chunk.plain = plaintext_.write(plain, offset);
    blankStagingSlots(rig_, chunk);
    ASSERT_EQ(rig_.run(Operation::kSeal, *key_, chunk, ways), Outcome::kDone);
    EXPECT_TRUE(same(plaintext_.read(), plain));
    const Buffer sealed = readStagingSlots(rig_, chunk);
    for (const CipherLibrary library : std::set{fastestCipherLibrary(), CipherLibrary::kGcrypt}) {
      ASSERT_TRUE(same(sealed, sealOnHost(traffic_, chunk, plain, library))) << cipherLibraryName(library);
    }

    chunk.plain = plaintext_.blank(bytes, offset);
    ASSERT_EQ(rig_.run(Operation::kOpen, *key_, chunk, ways), Outcome::kDone);
    EXPECT_TRUE(same(plaintext_.read(), plain));
    EXPECT_TRUE(same(readStagingSlots(rig_, chunk), sealed));
  }

  std::mt19937_64 random_{static_cast<uint64_t>(GetParam())};
  Rig rig_{32, 1};
  Plaintext plaintext_{kMaxChunkSegments * kSegmentBytes};
  const TrafficKey traffic_ = randomKey(random_, GetParam());
  const std::unique_ptr<Engine::Key> key_ = rig_.engine.prepare(traffic_);
};

class AesCiphers : public Ciphers {
 protected:
  // The cases that the engine can take: a 96-bit IV, some text, and no associated data.
  static std::vector<TestVector> nistCases(const char* kind) {
    auto cases = readVectors(concat("ciphers/AES/GCM/gcm", kind, 8 * keyBytesOf(GetParam()), ".rsp"));
    std::erase_if(cases, [](const TestVector& v) {
      return v.at("IVlen") != "96" || v.at("AADlen") != "0" || v.at("PTlen") == "0";
    });
    return cases;
  }

  std::unique_ptr<Engine::Key> prepare(const TestVector& v) { return Ciphers::prepare(v.bytes("Key"), v.bytes("IV")); }
};

class ChaChaCipher : public Ciphers {
 protected:
  // The bytes that the key adds to a plaintext, as the first segment of message 0.
  Buffer keystream(size_t bytes) const {
    Buffer text(bytes), tag(kTagBytes);
    traffic_.aead()->seal(traffic_.nonce(0, 0), {}, text, text.data(), tag.data());
    return text;
  }

  // Both ways, against the host, with the plaintext that gives this ciphertext. Returns the tag.
  Buffer checkCiphertext(const Buffer& text) {
    Buffer plain = keystream(text.size());
    std::ranges::transform(plain, text, plain.begin(), std::bit_xor());
    const Chunk chunk = chunkOf(plaintext_.write(plain), plain.size());
    blankStagingSlots(rig_, chunk);
    EXPECT_EQ(rig_.run(Operation::kSeal, *key_, chunk), Outcome::kDone);
    EXPECT_TRUE(same(readStagingSlots(rig_, chunk), sealOnHost(traffic_, chunk, plain)));
    EXPECT_EQ(rig_.run(Operation::kOpen, *key_, chunk), Outcome::kDone);
    return {rig_.stagingSlot(0) + kSlotTagOffset, rig_.stagingSlot(0) + kSlotTextOffset};
  }
};

std::string nameOfCase(const ::testing::TestParamInfo<Cipher>& test) {
  return test.param == Cipher::kChaCha20Poly1305 ? "ChaCha" : concat("Aes", 8 * keyBytesOf(test.param));
}
INSTANTIATE_TEST_SUITE_P(, Ciphers, ::testing::ValuesIn(kCiphers), nameOfCase);
INSTANTIATE_TEST_SUITE_P(, AesCiphers, ::testing::Values(Cipher::kAes128Gcm, Cipher::kAes256Gcm), nameOfCase);
INSTANTIATE_TEST_SUITE_P(, ChaChaCipher, ::testing::Values(Cipher::kChaCha20Poly1305), nameOfCase);

TEST_P(AesCiphers, SealsNistVectors) {
  const auto cases = nistCases("EncryptExtIV");
  ASSERT_EQ(cases.size(), 420);
  for (const TestVector& v : cases) {
    const Buffer plain = v.bytes("PT"), tag = v.bytes("Tag");  // a short tag is the start of the whole one
    ASSERT_EQ(rig_.run(Operation::kSeal, *prepare(v), chunkOf(plaintext_.write(plain), plain.size())), Outcome::kDone);
    const uint8_t *text = rig_.stagingSlot(0) + kSlotTextOffset, *ourTag = rig_.stagingSlot(0) + kSlotTagOffset;
    ASSERT_TRUE(same({text, text + plain.size()}, v.bytes("CT"))) << "key " << v.at("Key");
    ASSERT_TRUE(same({ourTag, ourTag + tag.size()}, tag)) << "key " << v.at("Key");
  }
}

TEST_P(AesCiphers, OpensOrRefusesNistVectors) {
  auto cases = nistCases("Decrypt");
  std::erase_if(cases, [](const TestVector& v) { return v.at("Taglen") != "128"; });
  ASSERT_EQ(cases.size(), 60);
  for (const TestVector& v : cases) {
    const Buffer text = v.bytes("CT");
    std::ranges::copy(text, rig_.stagingSlot(0) + kSlotTextOffset);
    std::ranges::copy(v.bytes("Tag"), rig_.stagingSlot(0) + kSlotTagOffset);
    const bool forged = v.contains("FAIL");
    ASSERT_EQ(rig_.run(Operation::kOpen, *prepare(v), chunkOf(plaintext_.blank(text.size()), text.size())),
              forged ? Outcome::kForged : Outcome::kDone)
        << "key " << v.at("Key");
    ASSERT_TRUE(same(plaintext_.read(), forged ? Buffer(text.size(), kGuard) : v.bytes("PT"))) << "key " << v.at("Key");
  }
}

// Records have no associated data, and these cases do. That changes only the tag, so the tag is held against
// libgcrypt's, which the host's tests hold against the same cases.
TEST_P(ChaChaCipher, SealsPublishedVectors) {
  auto cases = readVectors("ciphers/ChaCha20Poly1305/boringssl.txt");
  std::erase_if(cases, [](const TestVector& v) { return v.bytes("IN").empty(); });
  ASSERT_GE(cases.size(), 60);
  for (const TestVector& v : cases) {
    Buffer plain = v.bytes("IN"), tag(kTagBytes);
    ASSERT_EQ(rig_.run(Operation::kSeal, *prepare(v.bytes("KEY"), v.bytes("NONCE")),
                       chunkOf(plaintext_.write(plain), plain.size())),
              Outcome::kDone);
    const uint8_t* text = rig_.stagingSlot(0) + kSlotTextOffset;
    ASSERT_TRUE(same({text, text + plain.size()}, v.bytes("CT"))) << "case " << v.at("COUNT");
    Nonce nonce;
    std::ranges::copy(v.bytes("NONCE"), nonce.begin());
    Aead::create(GetParam(), v.bytes("KEY"), CipherLibrary::kGcrypt)->seal(nonce, {}, plain, plain.data(), tag.data());
    ASSERT_TRUE(same({text - kTagBytes, text}, tag)) << "case " << v.at("COUNT");
  }
}

TEST_P(ChaChaCipher, HashesTheLargestAndSmallestBlocks) {
  for (const uint8_t byte : {0xff, 0}) checkCiphertext(Buffer(kSegmentBytes, byte));
}

// A number modulo Poly1305's prime, by libgcrypt's arithmetic.
class Modular {
 public:
  explicit Modular(int64_t value = 0) {
    gcry_mpi_set_ui(get(), std::abs(value));
    if (value < 0) gcry_mpi_sub(get(), prime(), get());
  }
  // Little-endian.
  explicit Modular(ConstBytes bytes) {
    for (size_t bit = 0; bit < 8 * bytes.size(); ++bit) {
      if (bytes[bit / 8] >> bit % 8 & 1) gcry_mpi_set_bit(get(), bit);
    }
  }

  Buffer bytes() const {
    Buffer result(17);
    for (size_t bit = 0; bit < 130; ++bit) result[bit / 8] |= gcry_mpi_test_bit(get(), bit) << bit % 8;
    return result;
  }
  Modular operator-(const Modular& other) const { return combine(gcry_mpi_subm, other); }
  Modular operator*(const Modular& other) const { return combine(gcry_mpi_mulm, other); }
  Modular inverse() const {
    Modular result;
    gcry_mpi_invm(result.get(), get(), prime());
    return result;
  }

 private:
  static gcry_mpi_t prime() {
    static gcry_mpi_t value = nullptr;
    if (!value) gcry_mpi_scan(&value, GCRYMPI_FMT_HEX, "03fffffffffffffffffffffffffffffffb", 0, nullptr);
    return value;
  }
  Modular combine(decltype(&gcry_mpi_subm) operation, const Modular& other) const {
    Modular result;
    operation(result.get(), get(), other.get(), prime());
    return result;
  }
  gcry_mpi_t get() const { return value_.get(); }

  std::shared_ptr<gcry_mpi> value_{gcry_mpi_new(0), gcry_mpi_release};
};

// Chance never gives a hash that the last reduction changes. So this solves hash = ((a r + b) r + lengths) r for b.
TEST_P(ChaChaCipher, ReducesHashesOnBothSidesOfThePrime) {
  Buffer oneTimeKey(32);
  gcry_cipher_hd_t stream = nullptr;
  ASSERT_EQ(gcry_cipher_open(&stream, GCRY_CIPHER_CHACHA20, GCRY_CIPHER_MODE_STREAM, 0), 0);
  gcry_cipher_setkey(stream, traffic_.key().data(), traffic_.key().size());
  gcry_cipher_setiv(stream, traffic_.iv.data(), traffic_.iv.size());
  gcry_cipher_encrypt(stream, oneTimeKey.data(), oneTimeKey.size(), nullptr, 0);
  gcry_cipher_close(stream);
  for (const int i : {3, 7, 11, 15}) oneTimeKey[i] &= 0x0f;
  for (const int i : {4, 8, 12}) oneTimeKey[i] &= 0xfc;
  const Modular r(ConstBytes(oneTimeKey).first(16)), overR = r.inverse();
  const Modular lengths(Buffer{0, 0, 0, 0, 0, 0, 0, 0, 32, 0, 0, 0, 0, 0, 0, 0, 1});

  for (int hash = -6; hash <= 6; ++hash) {
    Buffer a, b;
    do {
      a = randomBytes(random_, 16);
      a.push_back(1);
      b = ((Modular(hash) * overR - lengths) * overR - Modular(a) * r).bytes();
    } while (b.back() != 1);
    a.insert(a.erase(a.end() - 1), b.begin(), b.end() - 1);
    const Buffer tag = checkCiphertext(a);
    EXPECT_EQ(tag[0], static_cast<uint8_t>(Modular(hash).bytes()[0] + oneTimeKey[16])) << "the hash is not " << hash;
  }
}

// Where a block, a line, a warp's part, the counter's low byte, a row, a batch of rows and a segment end.
TEST_P(Ciphers, AgreesWithTheHostAroundEveryBoundary) {
  for (const size_t boundary : {8, 16, 64, 120, 128, 512, 254 * 16, 255 * 16, 4096, 8192, 16384, 28672, 32768}) {
    for (const size_t bytes : {boundary - 1, boundary, boundary + 1}) checkBothWays(bytes, 0, 1);
  }
}

TEST_P(Ciphers, AgreesWithTheHostAtEveryAlignment) {
  for (size_t offset = 0; offset <= 16; ++offset) checkBothWays(1 + random_() % 10000, offset, 1);
}

TEST_P(Ciphers, AgreesWithTheHostOnRandomChunks) {
  for (int i = 0; i < 40; ++i) {
    const size_t bytes = 1 + random_() % (size_t{2} << random_() % 18);
    checkBothWays(bytes, random_() % 2 ? random_() % 256 : random_() % 16 * 16, random_() % 4);
  }
}

TEST_P(Ciphers, AgreesWithTheHostOnTheLargestChunk) {
  checkBothWays(kMaxChunkSegments * kSegmentBytes, 0, 1);
  checkBothWays(kMaxChunkSegments * kSegmentBytes - 5, 4, kMaxChunkSegments);
}

TEST_P(Ciphers, AFlippedBitLeavesItsSegmentUntouched) {
  const Buffer plain = randomBytes(random_, 2 * kSegmentBytes + 1003);
  for (int i = 0; i < 12; ++i) {
    Chunk chunk = randomChunk(plain.size());
    const uint32_t segment = i % 3, bytes = chunk.segmentBytes(segment);
    const size_t places[] = {kSlotTagOffset + random_() % kTagBytes, kSlotTextOffset,
                             kSlotTextOffset + random_() % bytes, kSlotTextOffset + bytes - 1};
    SCOPED_TRACE(concat("segment ", segment, ", byte ", places[i / 3]));
    writeStagingSlots(rig_, chunk, sealOnHost(traffic_, chunk, plain));
    rig_.stagingSlot(chunk.stagingSlots[segment])[places[i / 3]] ^= 1 << random_() % 8;
    chunk.plain = plaintext_.blank(plain.size(), i % 2);
    EXPECT_EQ(rig_.run(Operation::kOpen, *key_, chunk), Outcome::kForged);
    Buffer expected = plain;
    std::fill_n(&expected[segment * kSegmentBytes], bytes, kGuard);
    EXPECT_TRUE(same(plaintext_.read(), expected));
  }
}

TEST_P(Ciphers, RefusesEveryOtherTagAndNonceAndLength) {
  const Buffer plain = randomBytes(random_, 50);
  Chunk chunk = randomChunk(plain.size());
  chunk.plain = plaintext_.blank(plain.size());
  writeStagingSlots(rig_, chunk, sealOnHost(traffic_, chunk, plain));
  uint8_t* stagingSlot = rig_.stagingSlot(chunk.stagingSlots[0]);
  for (size_t bit = 0; bit < 8 * kTagBytes; ++bit) {
    stagingSlot[kSlotTagOffset + bit / 8] ^= 1 << bit % 8;
    EXPECT_EQ(rig_.run(Operation::kOpen, *key_, chunk), Outcome::kForged) << "tag bit " << bit;
    stagingSlot[kSlotTagOffset + bit / 8] ^= 1 << bit % 8;
  }

  std::array<Chunk, 6> others;
  others.fill(chunk);
  others[0].message ^= 1;
  others[1].message ^= uint64_t{1} << 63;
  others[2].firstSegment ^= 1;
  others[3].endsMessage ^= true;
  others[4].bytes -= 1;
  others[5].bytes += 1;
  stagingSlot[kSlotTextOffset + plain.size()] = 0;  // the same as padding, so that only the length tells them apart
  for (const Chunk& other : others) EXPECT_EQ(rig_.run(Operation::kOpen, *key_, other), Outcome::kForged);
  EXPECT_TRUE(same(plaintext_.read(), Buffer(plain.size(), kGuard)));
  EXPECT_EQ(rig_.run(Operation::kOpen, *key_, chunk), Outcome::kDone);
}

}  // namespace
}  // namespace hushring::testing
