#include <gcrypt.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include <csignal>
#include <numeric>
#include <set>
#include <thread>

#include "crypto/noise.h"
#include "crypto/primitives.h"
#include "crypto/record.h"
#include "engine/host_engine.h"
#include "engine/publish.h"
#include "harness/native/helpers.h"
#include "harness/native/vectors.h"

namespace hushring::testing {
namespace {

using Buffer = std::vector<uint8_t>;

template <class Array>
Array arrayOf(const Buffer& bytes) {
  Array array;
  Reader(bytes).bytes(array);
  return array;
}

class EachLibrary : public ::testing::TestWithParam<CipherLibrary> {
  void SetUp() override {
    if (GetParam() == CipherLibrary::kIpsecMb && fastestCipherLibrary() != GetParam())
      GTEST_SKIP() << "no ipsec-mb here";
  }
};
INSTANTIATE_TEST_SUITE_P(Aead, EachLibrary, ::testing::Values(CipherLibrary::kIpsecMb, CipherLibrary::kGcrypt),
                         [](const auto& test) {
                           return test.param == CipherLibrary::kGcrypt ? "libgcrypt" : "ipsec_mb";
                         });

TEST_P(EachLibrary, MatchesNist) {
  int accepted = 0, refused = 0;
  for (const char* file : {"gcmEncryptExtIV128", "gcmEncryptExtIV256", "gcmDecrypt128", "gcmDecrypt256"}) {
    for (const TestVector& vector : readVectors(concat("ciphers/AES/GCM/", file, ".rsp"))) {
      if (vector.at("IVlen") != "96" || vector.at("Taglen") != "128") continue;
      const Buffer key = vector.bytes("Key");
      const auto aead = Aead::create(key.size() == 16 ? Cipher::kAes128Gcm : Cipher::kAes256Gcm, key, GetParam());
      const auto nonce = arrayOf<Nonce>(vector.bytes("IV"));
      const Buffer associated = vector.bytes("AAD"), sealed = vector.bytes("CT"), tag = vector.bytes("Tag");
      Buffer out(sealed.size()), outTag(kTagBytes);
      const bool authentic = aead->open(nonce, associated, sealed, out.data(), tag.data());
      ASSERT_EQ(authentic, !vector.contains("FAIL")) << file << ' ' << vector.at("Key");
      ++(authentic ? accepted : refused);
      if (!authentic) continue;
      ASSERT_EQ(out, vector.bytes("PT"));
      aead->seal(nonce, associated, out, out.data(), outTag.data());
      ASSERT_EQ(out, sealed);
      ASSERT_EQ(outTag, tag);
    }
  }
  EXPECT_EQ(accepted + refused, 1500);
  EXPECT_GT(refused, 300);
}

// BoringSSL's begin with that of RFC 8439, and OpenSSL's include a forgery.
TEST_P(EachLibrary, MatchesTheVectorsOfChaCha20Poly1305) {
  int accepted = 0, refused = 0;
  for (const auto& [file, key, iv, aad, in, ct, mac] :
       {std::array{"boringssl", "KEY", "NONCE", "AD", "IN", "CT", "TAG"},
        std::array{"openssl", "Key", "IV", "AAD", "Plaintext", "Ciphertext", "Tag"}}) {
    for (const TestVector& vector : readVectors(concat("ciphers/ChaCha20Poly1305/", file, ".txt"))) {
      SCOPED_TRACE(concat(file, ' ', vector.at("COUNT")));
      const auto aead = Aead::create(Cipher::kChaCha20Poly1305, vector.bytes(key), GetParam());
      const auto nonce = arrayOf<Nonce>(vector.bytes(iv));
      const Buffer associated = vector.bytes(aad), sealed = vector.bytes(ct), tag = vector.bytes(mac);
      Buffer out(sealed.size()), outTag(kTagBytes);
      const bool authentic = aead->open(nonce, associated, sealed, out.data(), tag.data());
      ASSERT_EQ(authentic, !vector.contains("Result"));
      ++(authentic ? accepted : refused);
      if (!authentic) continue;
      ASSERT_EQ(out, vector.bytes(in));
      aead->seal(nonce, associated, out, out.data(), outTag.data());
      ASSERT_EQ(out, sealed);
      ASSERT_EQ(outTag, tag);
    }
  }
  EXPECT_GE(accepted, 70);
  EXPECT_GE(refused, 1);
}

// One library seals and the other opens, at seeded lengths, alignments and thread counts.
TEST_P(EachLibrary, OpensWhatTheOtherSealsAndPublishesOnlyVerifiedSegments) {
  Buffer staging(kMaxChunkSegments * kStagingSlotBytes);
  ThreadPool threadPool(2);
  std::mt19937_64 random(1);
  for (int round = 0; round < 180; ++round) {
    HostEngine sealer(staging, threadPool, round & 2 ? Exposure::kExposed : Exposure::kPrivate, GetParam());
    HostEngine opener(staging, threadPool, round & 4 ? Exposure::kExposed : Exposure::kPrivate,
                      GetParam() == CipherLibrary::kGcrypt ? fastestCipherLibrary() : CipherLibrary::kGcrypt);
    const TrafficKey key =
        KeyRatchet(arrayOf<Secret>(randomBytes(32, round)), "test", kCiphers[round % kCiphers.size()]).next();
    Chunk chunk{.bytes = static_cast<uint32_t>(1 + random() % (size_t{2} << random() % 19)),
                .message = random(),
                .firstSegment = static_cast<uint32_t>(random() % 1000),
                .endsMessage = true};
    std::iota(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), 0);
    std::shuffle(chunk.stagingSlots.begin(), chunk.stagingSlots.end(), random);
    const auto run = [&](HostEngine& engine, Engine::Operation operation, uint8_t* plain) {
      chunk.plain = plain;
      const auto prepared = engine.prepare(key);
      const auto ticket = engine.start(operation, *prepared, chunk, random() % (chunk.segments() + 1)).value_or(-1);
      Engine::Outcome outcome{};
      while ((outcome = engine.poll(ticket)) == Engine::Outcome::kPending) threadPool.help();
      return outcome;
    };

    const size_t from = random() % 130, to = random() % 130;
    Buffer source = randomBytes(from + chunk.bytes, round), target(to + chunk.bytes + 130), expected = target;
    std::copy_n(&source[from], chunk.bytes, &expected[to]);
    ASSERT_EQ(run(sealer, Engine::Operation::kSeal, &source[from]), Engine::Outcome::kDone);
    ASSERT_EQ(run(opener, Engine::Operation::kOpen, &target[to]), Engine::Outcome::kDone);
    ASSERT_TRUE(target == expected) << round;

    const uint32_t victim = random() % chunk.segments(), bytes = chunk.segmentBytes(victim);
    staging[chunk.stagingSlots[victim] * kStagingSlotBytes + kSlotTagOffset + random() % (kTagBytes + bytes)] ^=
        1 << random() % 8;
    target.assign(target.size(), 0);
    ASSERT_EQ(run(opener, Engine::Operation::kOpen, &target[to]), Engine::Outcome::kForged);
    ASSERT_TRUE(std::memcmp(&target[to + victim * kSegmentBytes], Buffer(bytes).data(), bytes) == 0) << round;
  }
}

// A timer's signal stands in for a NIC: it interrupts the engine anywhere, even on one core.
TEST_P(EachLibrary, AWriteToStagingDuringTheWorkNeverPassesForAuthentic) {
  static std::atomic<uint8_t*> target;
  const auto previous = std::signal(SIGALRM, [](int) {
    if (uint8_t* const byte = target.exchange(nullptr)) *byte ^= 1;
  });
  const itimerval often{{0, 97}, {0, 97}}, never{};
  ASSERT_EQ(setitimer(ITIMER_REAL, &often, nullptr), 0);

  Buffer staging(kStagingSlotBytes), source = randomBytes(kSegmentBytes, 1), opened(kSegmentBytes);
  ThreadPool threadPool(0);
  HostEngine engine(staging, threadPool, Exposure::kExposed, GetParam());
  const auto key = engine.prepare(TrafficKey{});
  const auto run = [&](Engine::Operation operation, Buffer& plain, uint8_t* victim) {
    target = victim;
    const auto ticket = engine.start(operation, *key, {.plain = plain.data(), .bytes = kSegmentBytes}, 0);
    target = nullptr;
    return engine.poll(ticket.value_or(-1)) == Engine::Outcome::kDone;
  };
  int refused = 0, wrong = 0;
  for (size_t round = 0; round < 1'000'000 && refused < 100; ++round) {
    uint8_t* const victim = &staging[kSlotTextOffset + round * 1021 % kSegmentBytes];
    run(Engine::Operation::kSeal, source, round % 2 ? victim : nullptr);
    const bool authentic = run(Engine::Operation::kOpen, opened, round % 2 ? nullptr : victim);
    refused += !authentic;
    wrong += authentic && opened != source;
  }
  setitimer(ITIMER_REAL, &never, nullptr);
  std::signal(SIGALRM, previous);
  EXPECT_EQ(refused, 100);
  EXPECT_EQ(wrong, 0);
}

TEST(Primitives, HkdfMatchesRfc5869) {
  const auto vectors = readVectors("KDF/rfc-5869-HKDF-SHA256.txt");
  ASSERT_EQ(vectors.size(), 3U);
  for (const TestVector& vector : vectors) {
    Buffer out(std::stoi(vector.at("L")));
    hkdfExpand(hkdfExtract(vector.bytes("salt"), vector.bytes("IKM")), vector.bytes("info"), out);
    EXPECT_EQ(out, vector.bytes("OKM"));
  }
}

TEST(Primitives, X25519MatchesRfc7748AndRefusesSmallOrder) {
  const auto vectors = readVectors("asymmetric/X25519/rfc7748.txt");
  ASSERT_FALSE(vectors.empty());
  for (const TestVector& vector : vectors) {
    const auto scalar = arrayOf<Secret>(vector.bytes("INPUT_SCALAR"));
    EXPECT_EQ(hex(x25519(scalar, arrayOf<PublicKey>(vector.bytes("INPUT_U")))), hex(vector.bytes("OUTPUT_U")));
    for (const PublicKey& point : {PublicKey{0}, PublicKey{1}}) EXPECT_THROW(x25519(scalar, point), Error);
  }
}

// RFC 7748 ignores the top bit, and takes what is above the prime modulo it.
TEST(Primitives, X25519TakesEveryEncodingOfAPoint) {
  const auto scalar = arrayOf<Secret>(randomBytes(32, 1));
  const auto primePlus = [](int offset) {
    PublicKey point;
    point.fill(0xff);
    point.front() = 0xed + offset;
    point.back() = 0x7f;
    return point;
  };
  PublicKey flagged{9};
  flagged.back() = 0x80;
  for (const PublicKey& base : {flagged, primePlus(9)})
    EXPECT_EQ(hex(x25519(scalar, base)), hex(x25519PublicKey(scalar)));
  for (const int offset : {-1, 0, 1}) EXPECT_THROW(x25519(scalar, primePlus(offset)), Error);
}

TEST(Libgcrypt, LeavesNoPartOfAnX25519SecretOnTheHeap) {
  const std::string maps = concat(std::ifstream("/proc/self/maps").rdbuf());
  const size_t entry = maps.find("[heap]");
  if (entry == std::string::npos) GTEST_SKIP() << "this allocator has no [heap]";
  const uintptr_t start = std::strtoull(&maps[maps.rfind('\n', entry) + 1], nullptr, 16);
  for (int round = 0; round < 20; ++round) {
    Secret scalar;
    fillRandom(scalar);
    const Secret shared = x25519(scalar, {9});
    const size_t bytes = reinterpret_cast<uintptr_t>(sbrk(0)) - start;
    for (const Secret* secret : {&std::as_const(scalar), &shared}) {
      for (size_t i = 0; i < Secret::size(); i += 8) {
        ASSERT_EQ(memmem(static_cast<char*>(sbrk(0)) - bytes, bytes, secret->data() + i, 8), nullptr) << round;
      }
    }
  }
}

TEST(Libgcrypt, SealsRightlyWithMoreKeysThanHandlesOnSeveralThreads) {
  struct Case {
    std::unique_ptr<Aead> aead;
    Buffer tag = Buffer(kTagBytes);
  };
  const Buffer plain = randomBytes(100, 0);
  const auto tagOf = [&](const Aead& aead) {
    Buffer sealed(plain.size()), tag(kTagBytes);
    aead.seal({}, {}, plain, sealed.data(), tag.data());
    return tag;
  };
  std::vector<Case> cases(300);
  for (size_t i = 0; i < cases.size(); ++i) {
    const Cipher cipher = kCiphers[i % kCiphers.size()];
    const Buffer key = randomBytes(keyBytesOf(cipher), i);
    cases[i].tag = tagOf(*Aead::create(cipher, key));
    cases[i].aead = Aead::create(cipher, key, CipherLibrary::kGcrypt);
  }
  std::array<std::jthread, 4> threads;
  for (unsigned seed = 0; seed < threads.size(); ++seed) {
    threads[seed] = std::jthread([&, seed] {
      std::mt19937 random(seed);
      for (int round = 0; round < 5000; ++round) {
        const Case& each = cases[random() % (round % 2 ? cases.size() : 3)];
        ASSERT_EQ(tagOf(*each.aead), each.tag);
      }
    });
  }
}

// Once a host has drawn random bytes from libgcrypt, opening a handle holds its lock for longer.
TEST(Libgcrypt, ServesAChildThatWasForkedWhileAnotherThreadUsedIt) {
  const auto use = [] { Aead::create(Cipher::kAes256Gcm, hkdfExtract(Secret(), {}), CipherLibrary::kGcrypt); };
  use();
  uint8_t drawn = 0;
  gcry_randomize(&drawn, 1, GCRY_STRONG_RANDOM);
  const std::jthread other([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) use();
  });
  for (int round = 0; round < 30; ++round) {
    usleep(200);
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      use();
      _exit(0);
    }
    int status = -1;
    ASSERT_EQ(waitpid(child, &status, 0), child);
    ASSERT_EQ(status, 0) << round;
  }
}

TEST(NoiseHandshake, RefusesAChangedMessageThatHasNoPayload) {
  std::array<uint8_t, kNoiseOverhead> message{};
  NoiseHandshake::nnPsk0(Secret(), {}).write({}, message);
  NoiseHandshake::nnPsk0(Secret(), {}).read(message, {});
  message.back() ^= 1;
  EXPECT_THROW(NoiseHandshake::nnPsk0(Secret(), {}).read(message, {}), Error);
}

constexpr char kNoNewProcess[] = "under qemu-user, a test cannot start its own program anew";

TEST(Libgcrypt, DoesNotEndAProcessThatIsOutOfMemory) {
  if (std::getenv("QEMU_LD_PREFIX")) GTEST_SKIP() << kNoNewProcess;
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's allocator ends the process itself";
#endif
  const auto multiplyWithoutMemory = [] {
    const PublicKey peer = x25519PublicKey(Secret());
    const rlimit none{};
    setrlimit(RLIMIT_AS, &none);
    for (size_t bytes = 1 << 20; bytes > 256; bytes /= 2) {
      for (void* volatile taken = &bytes; taken;) taken = std::malloc(bytes);
    }
    try {
      x25519(Secret(), peer);
    } catch (const std::bad_alloc&) {
      _exit(0);
    }
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(multiplyWithoutMemory(), ::testing::ExitedWithCode(0), "");
}

// Two at once would both cache the curve's prime, and leak one copy. The first is held in its first allocation.
TEST(Libgcrypt, RunsItsFirstMultiplicationAlone) {
  if (std::getenv("QEMU_LD_PREFIX")) GTEST_SKIP() << kNoNewProcess;
  const auto race = [] {
    static std::atomic<int> allocations = 0;
    const auto allocate = [](size_t bytes) {
      if (++allocations > 1) return std::malloc(bytes);
      std::thread([] { x25519PublicKey(Secret()); }).detach();
      usleep(200'000);
      _exit(allocations == 1 ? 0 : 1);
    };
    requireGcrypt();
    gcry_set_allocation_handler(allocate, allocate, nullptr, nullptr, nullptr);
    x25519PublicKey(Secret());
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(race(), ::testing::ExitedWithCode(0), "");
}

TEST(Libgcrypt, InFipsModeFailsTheHandshakeByName) {
  if (std::getenv("QEMU_LD_PREFIX")) GTEST_SKIP() << kNoNewProcess;
  const auto greet = [] {
    setenv("LIBGCRYPT_FORCE_FIPS_MODE", "1", 1);
    std::array<uint8_t, kNoiseOverhead> message{};
    std::fputs(errorOf([&] { NoiseHandshake::nnPsk0(Secret(), {}).write({}, message); }).c_str(), stderr);
    _exit(0);
  };
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, in which libgcrypt has not begun
  EXPECT_EXIT(greet(), ::testing::ExitedWithCode(0), "libgcrypt is in FIPS mode");
}

TEST(Publish, CopiesExactlyAtEveryAlignment) {
  const Buffer source = randomBytes(400, 2);
  for (size_t offset = 0; offset < 64; ++offset) {
    for (size_t bytes = 0; bytes <= source.size(); bytes += 1 + bytes / 50) {
      Buffer target(500), expected(500);
      std::copy_n(source.begin(), bytes, &expected[offset]);
      publish(&target[offset], {source.data(), bytes});
      ASSERT_TRUE(target == expected) << offset << ' ' << bytes;
    }
  }
}

HeaderStream headerStream(std::string_view label = "test") {
  return {KeyRatchet(Secret(), label, Cipher::kAes128Gcm), kMinRekeyBytes};
}

TEST(HeaderStream, NeverRepeatsItselfAcrossRekeys) {
  HeaderStream out = headerStream(), in = headerStream();
  std::set<std::string> seen;
  for (uint64_t i = 0; i < 3 * kMinRekeyBytes / kHeaderFieldBytes; ++i) {
    std::array<uint8_t, kHeaderBytes> record;
    out.seal({RecordKind::kData, true, 3, 4, 5}, record);
    ASSERT_TRUE(seen.insert(hex(record)).second);
    const Header header = in.open(record);
    ASSERT_TRUE(header.kind == RecordKind::kData && header.newPayloadKey && header.segments == 3 && header.tag == 4 &&
                header.bytes == 5);
  }
}

TEST(HeaderStream, RefusesEveryChangedBitAndEveryRecordOutOfPlace) {
  HeaderStream out = headerStream();
  std::array<uint8_t, kHeaderBytes> first, second;
  out.seal({RecordKind::kData}, first);
  out.seal({RecordKind::kData}, second);
  const auto refuses = [](HeaderStream in, std::array<uint8_t, kHeaderBytes> record) {
    return errorOf([&] { (void)in.open(record); }) != "no error";
  };
  EXPECT_FALSE(refuses(headerStream(), first));
  EXPECT_TRUE(refuses(headerStream(), second));
  EXPECT_TRUE(refuses(headerStream("other"), first));
  for (size_t bit = 0; bit < 8 * kHeaderBytes; ++bit) {
    auto changed = first;
    changed[bit / 8] ^= 1 << bit % 8;
    EXPECT_TRUE(refuses(headerStream(), changed)) << bit;
  }
}

}  // namespace
}  // namespace hushring::testing
