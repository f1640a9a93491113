// HEAR on the host: the choice of scheme, the masks, the integer schemes and verification.
#include <openssl/evp.h>

#include <set>

#include "engine/host_engine.h"
#include "harness/native/hear_cases.h"
#include "harness/native/helpers.h"

namespace hushring::testing {
namespace {

using enum DataType;
using enum ReduceOp;
using hear::Format;
using hear::Scheme;
using hear::Uint128;
using Outcome = Engine::Outcome;

constexpr hear::Options kUnverified{.verify = false};

class Hear : public ::testing::Test {
 protected:
  std::vector<Buffer> inputsFor(const Format& format, size_t count) {
    std::vector<Buffer> inputs;
    while (inputs.size() < format.contributors) inputs.push_back(tameInput(format.type, count, random_));
    return inputs;
  }

  std::mt19937_64 random_{5};
  hear::HostKeys keys_{hearKeys(1)};
};

// Gives each stream the same few bytes, whatever the position.
struct ChosenNoise final : Ctr {
  explicit ChosenNoise(std::vector<Buffer> chosen) : streams(std::move(chosen)) {}
  void generate(const CounterBlock& first, Bytes keystream) const override {
    std::ranges::copy(streams.at(first[9]), keystream.begin());
  }
  std::vector<Buffer> streams;
};

// By OpenSSL, from single blocks.
Buffer keystreamOf(const TrafficKey& key, uint64_t operation, uint16_t stream, uint64_t firstBlock, size_t bytes) {
  Buffer blocks((bytes + 15) / 16 * 16);
  Writer counters(blocks);
  for (uint64_t index = firstBlock; !counters.rest().empty(); ++index) {
    counters.number(operation).number(stream).number<uint16_t>(index >> 32).number<uint32_t>(index);
  }
  const std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)> context(EVP_CIPHER_CTX_new(),
                                                                                EVP_CIPHER_CTX_free);
  int written = 0;
  EVP_EncryptInit(context.get(), key.key().size() == 16 ? EVP_aes_128_ecb() : EVP_aes_256_ecb(), key.key().data(),
                  nullptr);
  EVP_EncryptUpdate(context.get(), blocks.data(), &written, blocks.data(), blocks.size());
  EXPECT_EQ(written, blocks.size());
  return blocks;
}

TEST(HearChoice, TakesTheNarrowestCodewordThatHoldsTheSum) {
  const auto bytes = [](DataType type, unsigned contributors, const hear::Options& options = {}) {
    return unsigned{formatOf(type, kSum, contributors, options).elementBytes};
  };
  for (const auto& [type, most, narrow] :
       {std::tuple{kFloat16, 16, 2U}, {kBfloat16, 128, 2}, {kFloat32, 128, 4}, {kInt8, 256, 2}}) {
    EXPECT_EQ(bytes(type, most), narrow) << nameOf(type);
    EXPECT_EQ(bytes(type, most + 1), 2 * narrow) << nameOf(type);
  }
  EXPECT_EQ(bytes(kFloat64, 1024), 8);
  EXPECT_EQ(bytes(kInt32, 4096), 8);
  EXPECT_EQ(bytes(kUint64, 2), 16);
  for (const DataType type : {kInt8, kInt32, kUint64}) EXPECT_EQ(bytes(type, 4096, kUnverified), sizeOf(type));
  for (const DataType type : {kInt8, kBfloat16}) EXPECT_EQ(bytes(type, 2, {.verify = false, .plainAdder = true}), 4);
}

TEST(HearChoice, SaysWhyInsteadOfPickingAWeakerScheme) {
  const auto refusal = [](DataType type, ReduceOp op, unsigned contributors, const hear::Options& options = {}) {
    const hear::Choice choice = hear::choose(type, op, contributors, options);
    return std::string(choice.format ? "accepted" : choice.refusal);
  };
  for (const ReduceOp op : {kMin, kMax, kAnd, kOr}) EXPECT_THAT(refusal(kInt32, op, 2), HasSubstr("no inverse"));
  EXPECT_THAT(refusal(kInt32, kProd, 2), HasSubstr("cannot be verified"));
  EXPECT_THAT(refusal(kFloat32, kSum, 2, {.floats = Floats::kHfp}), HasSubstr("cannot be verified"));
  EXPECT_THAT(refusal(kFloat32, kProd, 2, kUnverified), HasSubstr("only HFP"));
  EXPECT_THAT(refusal(kFloat64, kSum, 1025), HasSubstr("no room"));
  EXPECT_THAT(refusal(kInt32, kXor, 2, {.plainAdder = true}), HasSubstr("only adds"));
  EXPECT_THAT(refusal(kInt32, kSum, 4097), HasSubstr("1 to 4096"));
  EXPECT_THAT(errorOf([&] { refusal(kFloat32, kSum, 2, {.gamma = 3}); }), HasSubstr("gamma must be 0 to 2"));
  EXPECT_THAT(errorOf([&] { refusal(kFloat32, kSum, 2, {.exponent = 1025}); }), HasSubstr("-1074 to 1024"));
}

TEST_F(Hear, TheWorkedExampleModulo16) {
  keys_.masks = std::make_unique<ChosenNoise>(std::vector<Buffer>{{2, 1}, {1, 7}});
  const auto modulo16 = [](Buffer b) { return Buffer{uint8_t(b[0] % 16), uint8_t(b[1] % 16)}; };
  const MaskedAllreduce allreduce{formatOf(kUint8, kSum, 2, kUnverified), keys_};
  const std::vector<Masked> sent = allreduce.mask({{1, 5}, {3, 8}});
  EXPECT_EQ(modulo16(sent[0].codewords), (Buffer{2, 15}));
  EXPECT_EQ(modulo16(sent[1].codewords), (Buffer{4, 15}));
  EXPECT_EQ(modulo16(allreduce.combine(sent).codewords), (Buffer{6, 14}));
  EXPECT_EQ(allreduce.unmask(allreduce.combine(sent)), (Buffer{4, 13}));
}

TEST_F(Hear, TheWorkedExampleOfHfpSumV1) {
  const auto ciphertext = [](double significand, uint32_t exponent) {  // 10 bits of exponent and 21 of fraction
    Buffer codeword(4);
    setElement(codeword, kUint32, 0, exponent << 21 | static_cast<uint32_t>((significand - 1) * 0x1p21));
    return codeword;
  };
  keys_.masks = std::make_unique<ChosenNoise>(std::vector<Buffer>{ciphertext(1.5, 13)});
  const MaskedAllreduce allreduce{formatOf(kFloat32, kSum, 2, {false, Floats::kHfp}), keys_};
  const Masked total =
      allreduce.combine(allreduce.mask({floatsOf(kFloat32, {1.75 * 0x1p7}), floatsOf(kFloat32, {1.25 * 0x1p9})}));
  EXPECT_EQ(total.codewords, ciphertext(1.265625, 23));
  EXPECT_EQ(allreduce.unmask(total), floatsOf(kFloat32, {1.6875 * 0x1p9}));
}

TEST_F(Hear, MasksAreOpenSslsKeystream) {
  constexpr size_t kCount = 5001;
  constexpr uint64_t kOperation = 0x0123456789abcdef, kFirst = (uint64_t{1} << 34) - 1024;  // across a carry
  const Buffer plain = randomBytes(4 * kCount, 1);
  for (const CipherLibrary library : {CipherLibrary::kGcrypt, fastestCipherLibrary()}) {
    for (const Cipher cipher : {Cipher::kAes128Gcm, Cipher::kAes256Gcm}) {
      const hear::Keys raw = hearKeys(2, cipher);
      const hear::HostKeys keys(raw, library);
      const MaskedAllreduce allreduce{formatOf(kInt32, kSum, 300, kUnverified), keys, kOperation, kFirst};
      for (const uint16_t rank : {0, 255, 299}) {
        const Buffer own = keystreamOf(raw.mask, kOperation, rank, kFirst / 4, plain.size());
        const Buffer next = keystreamOf(raw.mask, kOperation, rank + 1, kFirst / 4, plain.size());
        Buffer wanted = plain;
        for (size_t i = 0; i < kCount; ++i) {
          const uint64_t mask = elementOf(own, kInt32, i) - (rank == 299 ? 0 : elementOf(next, kInt32, i));
          setElement(wanted, kInt32, i, elementOf(plain, kInt32, i) + mask);
        }
        Masked sent(allreduce.format, kCount);
        allreduce.run(PassKind::kMask, rank, plain, sent);
        EXPECT_TRUE(sent.codewords == wanted)
            << cipherLibraryName(library) << ", " << cipherName(cipher) << ", rank " << rank;
      }
    }
  }
}

TEST_F(Hear, TagsAreTheDocumentedHashes) {
  const Buffer key = keystreamOf(hearKeys(1).hash, 0, 0, 0, 8192), plain = randomBytes(8192, 3);
  const auto tagOf = [&](DataType type, ReduceOp op) {
    const Buffer block(plain.begin(), plain.begin() + 1024 * sizeOf(type));
    return MaskedAllreduce{formatOf(type, op, 2), keys_}.mask({block})[0].tags;
  };
  const auto bytesOf = [](Uint128 tag) {
    return Buffer(reinterpret_cast<uint8_t*>(&tag), reinterpret_cast<uint8_t*>(&tag + 1));
  };
  uint64_t low = 0, high = 0;
  Uint128 wide = 0, carryless = 0;
  for (size_t j = 0; j < 1024; ++j) {
    const uint64_t k = elementOf(key, kUint64, j);
    low += int64_t{int32_t(k)} * int8_t(plain[j]);
    high += int64_t{int32_t(k >> 32)} * int8_t(plain[j]);
    wide += __int128{int64_t(k)} * int32_t(elementOf(plain, kInt32, j));
    for (int bit = 0; bit < 64; ++bit) carryless ^= Uint128{k >> bit & 1 ? elementOf(plain, kUint64, j) : 0} << bit;
  }
  EXPECT_EQ(tagOf(kInt8, kSum), bytesOf(Uint128{high} << 64 | low));
  EXPECT_EQ(tagOf(kInt32, kSum), bytesOf(wide));
  EXPECT_EQ(tagOf(kUint64, kXor), bytesOf(carryless));
}

TEST_F(Hear, IntegerResultsAreThePlainOnes) {
  for (const DataType type : {kInt8, kUint8, kInt32, kUint32, kInt64, kUint64}) {
    const std::vector<uint64_t> special = OperandPairs::specialValues(type);
    for (const auto& [op, verify] : {std::pair{kSum, false},
                                     {kSum, true},
                                     {kAvg, false},
                                     {kAvg, true},
                                     {kXor, false},
                                     {kXor, true},
                                     {kProd, false}}) {
      // 31 and 256 are the most that the narrower codewords of bytes hold.
      for (const unsigned ranks : {1, 2, 3, 4, 5, 6, 7, 8, 9, 31, 32, 256, 257}) {
        const Format format = formatOf(type, op, ranks, {verify});
        std::vector<Buffer> inputs = inputsFor(format, special.size() + random_() % (ranks < 10 ? 2500 : 9));
        for (Buffer& input : inputs) {
          for (size_t i = 0; i < special.size(); ++i) setElement(input, type, i, special[i]);
        }
        Buffer wanted = inputs[0];
        for (unsigned i = 1; i < ranks; ++i) combineInto(wanted, inputs[i], {type, op});
        if (op == kAvg)
          computeOnHost({Arithmetic::Kind::kDivide, type, op, ranks, wanted.data(), wanted.data(), {}, wanted.size()});
        EXPECT_TRUE((MaskedAllreduce{format, keys_, random_()}(inputs)) == wanted) << describe(format);
      }
    }
  }
}

TEST_F(Hear, EqualInputsGiveUnrelatedCiphertexts) {
  constexpr size_t kCount = 8192;
  Secret secret;
  hear::KeySequence epochs(secret, Cipher::kAes128Gcm);
  const hear::HostKeys firstEpoch(epochs.next()), secondEpoch(epochs.next());
  for (const Format& format : {formatOf(kInt32, kSum, 3), formatOf(kFloat32, kSum, 3), formatOf(kInt8, kXor, 3)}) {
    std::set<uint64_t> seen;
    size_t words = 0;
    for (const MaskedAllreduce& allreduce : {MaskedAllreduce{format, keys_},
                                             {format, keys_, 2},
                                             {format, keys_, 1, kCount},
                                             {format, firstEpoch},
                                             {format, secondEpoch}}) {
      for (const Masked& sent : allreduce.mask({3, Buffer(kCount * sizeOf(format.type))})) {
        for (size_t i = 0; i < sent.codewords.size() / 8; ++i, ++words)
          seen.insert(elementOf(sent.codewords, kUint64, i));
        std::array<double, 256> counts{};
        for (const uint8_t byte : sent.codewords) ++counts[byte];
        const double mean = sent.codewords.size() / 256.0;
        double chiSquared = 0;
        for (const double count : counts) chiSquared += (count - mean) * (count - mean) / mean;
        EXPECT_NEAR(chiSquared, 255, 115) << describe(format);  // five standard deviations
      }
    }
    EXPECT_EQ(seen.size(), words) << describe(format);
  }
}

TEST_F(Hear, AProductHidesTrailingZeros) {
  const MaskedAllreduce allreduce{formatOf(kInt32, kProd, 2, kUnverified), keys_};
  for (const Masked& sent : allreduce.mask({2, Buffer(4 * 4096)})) {
    for (unsigned bit = 1; bit < 64; ++bit) {
      unsigned ones = 0;
      for (size_t i = 0; i < 4096; ++i) ones += elementOf(sent.codewords, kUint64, i) >> bit & 1;
      EXPECT_NEAR(ones, 2048, 160) << "bit " << bit;
    }
  }
}

TEST_F(Hear, TenThousandForgeriesAreCaughtBeforeTheirBlockIsStored) {
  constexpr size_t kCount = 1024 + 100;
  constexpr uint8_t kUntouched = 0xee;
  std::vector<Format> formats = everyFormat();
  std::erase_if(formats, [](const Format& f) { return !f.verified || f.averages; });
  unsigned attempts = 0, caught = 0;
  for (size_t f = 0; f < formats.size(); ++f) {
    const Format& format = formats[f];
    const MaskedAllreduce allreduce{format, keys_, 2 * f}, earlier{format, keys_, 2 * f + 1};
    const std::vector<Buffer> inputs = inputsFor(format, kCount);
    const std::vector<Masked> sent = allreduce.mask(inputs);
    const Masked honest = allreduce.combine(sent), replayed = earlier.combine(earlier.mask(inputs));
    const Buffer truth = allreduce.unmask(honest);
    const DataType codewordType = format.codewords().type;
    const size_t codewords = honest.codewords.size() / sizeOf(codewordType);
    const uint64_t top = uint64_t{1} << (8 * sizeOf(codewordType) - 1);
    for (; attempts < 10000 * (f + 1) / formats.size(); ++attempts) {
      Masked lie = honest;
      const size_t at = random_() % codewords, other = (at + 1 + random_() % 99) % codewords;
      const uint64_t constant = 1 + random_() % (2 * top - 1);
      const auto codeword = [&](size_t i) { return elementOf(honest.codewords, codewordType, i); };
      const auto set = [&](size_t i, uint64_t bits) { setElement(lie.codewords, codewordType, i, bits); };
      switch (attempts % 10) {
        case 0:
          set(at, codeword(at) ^ top);
          break;
        case 1:
          set(at, codeword(at) ^ top), set(other, codeword(other) ^ top);
          break;
        case 2:
          set(at, codeword(at) ^ top >> random_() % (8 * sizeOf(codewordType)));
          break;
        case 3:
          set(at, codeword(at) + constant);
          break;
        case 4:
          set(at, codeword(at) + constant), set(other, codeword(other) - constant);
          break;
        case 5:
          for (size_t i = 0; i < codewords; ++i) set(i, codeword(i) + (attempts % 20 < 10 ? constant : top));
          break;
        case 6:
          std::rotate(lie.codewords.begin(), lie.codewords.begin() + (1 + at % 99) * sizeOf(codewordType),
                      lie.codewords.end());
          break;
        case 7:
          combineInto(lie.codewords, sent[at % sent.size()].codewords, format.codewords());
          break;  // doubled
        case 8:
          lie.codewords = allreduce.combine({sent[at % 2], sent[2]}).codewords;
          break;  // the others dropped
        default:
          lie.codewords = replayed.codewords;
      }
      Buffer result(truth.size(), kUntouched);
      caught += allreduce.run(PassKind::kUnmask, 0, result, lie) == Outcome::kForged;
      const size_t block = format.elementBytes == 16 ? 512 : 1024;  // elements of two codewords each, or of one
      for (size_t begin = 0; begin < kCount; begin += block) {
        const size_t offset = begin * sizeOf(format.type),
                     bytes = std::min(block, kCount - begin) * sizeOf(format.type);
        ASSERT_TRUE(std::memcmp(&result[offset], &truth[offset], bytes) == 0 ||
                    std::memcmp(&result[offset], Buffer(bytes, kUntouched).data(), bytes) == 0)
            << describe(format) << ", attempt " << attempts;
      }
    }
  }
  EXPECT_EQ(caught, 10000);
}

TEST_F(Hear, EveryVectorUnitGivesTheSameBits) {
  for (const Format& format : everyFormat()) {
    const Buffer plain = randomBytes((1024 + random_() % 200) * sizeOf(format.type), random_());
    const auto everythingOn = [&](VectorUnit unit) {
      const MaskedAllreduce allreduce{format, keys_, 1, 0, unit};
      Masked sent(format, plain.size() / sizeOf(format.type));
      if (format.scheme == Scheme::kFloatSum) allreduce.run(PassKind::kFindExponents, 0, plain, sent);
      const Outcome outcome = allreduce.run(PassKind::kMask, 1, plain, sent);
      MaskedAllreduce trusting = allreduce;
      trusting.format.verified = false;
      return std::tuple(outcome, sent.exponents, sent.codewords, sent.tags, trusting.unmask(sent));
    };
    for (const VectorUnit unit : {VectorUnit::kAvx2, VectorUnit::kAvx512}) {
      if (unit > widestVectorUnit()) break;
      EXPECT_TRUE(everythingOn(unit) == everythingOn(VectorUnit::kBaseline)) << describe(format);
    }
  }
}

TEST_F(Hear, TheHostEngineSharesAPassAmongThreadsAndWorksInPlace) {
  constexpr size_t kCount = 150001;
  ThreadPool threadPool(2);
  HostEngine engine({}, threadPool);
  const auto keys = engine.prepare(hearKeys(1));
  const Format format = formatOf(kFloat32, kSum, 1);
  const MaskedAllreduce allreduce{format, keys_, 7, 1024};
  Buffer data = tameInput(kFloat32, kCount, random_);
  const Masked wanted = allreduce.mask({data})[0];
  Masked made(format, kCount);
  const auto run = [&](PassKind kind) {
    const Engine::Ticket ticket = engine
                                      .start({kind, format, 0, 7, 1024, kCount, data.data(), made.exponents.data(),
                                              data.data(), made.tags.data()},
                                             keys.get())
                                      .value_or(~0ULL);
    Outcome outcome;
    while ((outcome = engine.poll(ticket)) == Outcome::kPending) threadPool.help();
    return outcome;
  };
  ASSERT_EQ(run(PassKind::kFindExponents), Outcome::kDone);
  ASSERT_EQ(run(PassKind::kMask), Outcome::kDone);
  EXPECT_TRUE(made.exponents == wanted.exponents && data == wanted.codewords && made.tags == wanted.tags);
  ASSERT_EQ(run(PassKind::kUnmask), Outcome::kDone);
  EXPECT_TRUE(data == allreduce.unmask(wanted));
  data = wanted.codewords;
  data.back() ^= 1;
  EXPECT_EQ(run(PassKind::kUnmask), Outcome::kForged);
}

TEST_F(Hear, RefusesPassesAndCombinationsThatBreakTheRules) {
  alignas(16) uint8_t data[64] = {};
  const hear::Pass good{PassKind::kMask, formatOf(kFloat32, kSum, 2), 1, 0, 0, 1, data, data, data, data};
  const auto refusal = [&](auto change) {
    hear::Pass pass = good;
    change(pass);
    return errorOf([&] { pass.check(); });
  };
  EXPECT_EQ(refusal([](auto&) {}), "no error");
  EXPECT_THAT(refusal([](auto& p) { p.contributor = 2; }), HasSubstr("no contributor 2"));
  EXPECT_THAT(refusal([](auto& p) { p.first = 1000; }), HasSubstr("from element 1000"));
  EXPECT_THAT(refusal([](auto& p) { p.first = 1ULL << 42; }), HasSubstr("cannot work"));
  EXPECT_THAT(refusal([](auto& p) { p.tags += 8; }), HasSubstr("tags"));
  EXPECT_THAT(refusal([](auto& p) { p.exponents = nullptr; }), HasSubstr("exponents"));
  EXPECT_THAT(errorOf([&] { good.check(false); }), HasSubstr("need keys"));

  // A reducer takes these two bytes from strangers.
  unsigned known = 0;
  for (unsigned pair = 0; pair < 1 << 16; pair += pair % 256 == 31 ? 224 : 1) {
    const Arithmetic a{Arithmetic::Kind::kCombine, DataType(pair / 256), ReduceOp(pair % 256), 1, data, data, data, 64};
    if (errorOf([&] { a.check(); }) != "no error") continue;
    computeOnHost(a);
    ++known;
  }
  EXPECT_EQ(known, 6 * 8 + 4 * 5 + /* sums */ 2 + /* merges */ 2 + /* split products */ 4 + /* HFP */ 12 * 2 +
                       /* extremes of numbers */ 4 * 2 + /* wide sums */ 3);
}

}  // namespace
}  // namespace hushring::testing
