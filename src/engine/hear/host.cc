#include "engine/hear/host.h"

#include <endian.h>

#include <algorithm>
#include <bit>

#include "engine/hear/hfp.h"
#include "engine/hear/product.h"
#include "engine/vector_unit.h"

// Forces a visitor's lambda inline. Otherwise onVectorUnit would leave it compiled for the baseline instruction set.
#define INLINED __attribute__((always_inline))

namespace hushring::hear {
namespace {

using Outcome = Engine::Outcome;

// Keystream is made a tile at a time: kTileBytes, or one block of codewords if that is larger.
constexpr size_t kTileBytes = 4 << 10, kMaxBlockBytes = 8 * kBlockCodewords;
static_assert(kTileBytes <= kMaxBlockBytes && kMaxBlockBytes <= Ctr::kMaxBytes);

// Buffers arrive as bytes, and are worked on as whatever their elements are.
template <class T>
struct Items {
  using Item [[gnu::may_alias]] = T;
  Items(const uint8_t* bytes) : items(reinterpret_cast<Item*>(const_cast<uint8_t*>(bytes))) {}
  Item& operator[](size_t i) const { return items[i]; }
  Item* items;
};

template <class Body>
void visitWord(unsigned bytes, Body body) {
  if (bytes == 1) return body(uint8_t{});
  if (bytes == 2) return body(uint16_t{});
  if (bytes == 4) return body(uint32_t{});
  body(uint64_t{});
}

template <class Float>
[[gnu::always_inline]] inline void findExponents(const Pass& pass) {
  using Codes = ExponentCodes<Float>;
  using Bits = typename Float::Bits;
  const Items<Bits> plain = pass.plain;
  const Items<typename Codes::Code> codes = pass.exponents;
  const size_t count = pass.count;
  if (pass.format.ownExponents) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) codes[i] = Codes::own(plain[i]);
    return;
  }
  const auto findShared = [&](size_t group, size_t elements) INLINED {
    Bits largest = 0;
    for (size_t i = 0; i < elements; ++i) {
      largest = std::max<Bits>(largest, plain[group * kExponentGroup + i] & elementwise::kMagnitude<Bits>);
    }
    codes[group] = Codes::shared(largest);
  };
  for (size_t group = 0; group < count / kExponentGroup; ++group) findShared(group, kExponentGroup);
  if (count % kExponentGroup != 0) findShared(count / kExponentGroup, count % kExponentGroup);
}

// Carry-less multiplication in constant time, for processors without an instruction for it.
Uint128 carrylessTerm(uint64_t key, uint64_t word) {
  Uint128 product = 0;
  for (int i = 0; i < 64; ++i, key <<= 1) product = product << 1 ^ (word & -(key >> 63));
  return product;
}

#ifdef __x86_64__
[[gnu::target("pclmul")]] Uint128 hashByInstruction(const uint64_t* keys, Items<uint64_t> words, size_t count) {
  __m128i sum{};
  for (size_t j = 0; j < count; ++j) {
    sum ^= _mm_clmulepi64_si128(_mm_cvtsi64_si128(keys[j]), _mm_cvtsi64_si128(words[j]), 0);
  }
  return bitCast<Uint128>(sum);
}
#endif

// A pass of masking or unmasking, a tile at a time. Each step is a loop over a block that stays in the cache.
class Tiles {
 public:
  Tiles(const Pass& pass, const HostKeys& keys, VectorUnit unit)
      : pass_(pass),
        format_(pass.format),
        keys_(keys),
        unit_(unit),
        converts_(format_.converts()),
        blockElements_(format_.elementBytes == 16 ? kBlockCodewords / 2 : kBlockCodewords),
        tileElements_(std::max(kTileBytes / format_.elementBytes, blockElements_)) {}

  ~Tiles() {
    const size_t used = format_.codewordBytes(std::min(pass_.count, tileElements_));
    wipe(own_, used);
    wipe(next_, used);
  }

  Outcome run() {
    const bool masks = pass_.kind == Pass::Kind::kMask, chained = masks && format_.scheme != Scheme::kHfpSumV1;
    const unsigned stream = chained ? pass_.contributor : 0;
    const bool hasNext = chained && stream + 1 < format_.contributors;
    if (masks && !hasNext) std::memset(next_, 0, format_.codewordBytes(std::min(pass_.count, tileElements_)));
    if (isAdditive(format_) && !converts_ && !format_.verified && (masks || !dividesAfterwards(format_))) {
      masks ? runBare<true>(pass_.codewords, pass_.plain, stream, hasNext)
            : runBare<false>(pass_.plain, pass_.codewords, stream, false);
      return outcome_;
    }
    for (size_t done = 0; done < pass_.count;) {
      // Tiles are aligned in the whole vector, so the counter's low word never carries within one.
      const Pass tile =
          pass_.slice(done, std::min(pass_.count - done, tileElements_ - (pass_.first + done) % tileElements_));
      prefetch(tile);
      generate(tile, stream, own_);
      if (hasNext) generate(tile, stream + 1, next_);
      for (size_t at = 0; at < tile.count; at += blockElements_) {
        const Pass block = tile.slice(at, std::min(tile.count - at, blockElements_));
        const size_t offset = format_.codewordBytes(at);
        masks ? mask(block, own_ + offset, next_ + offset) : unmask(block, own_ + offset);
      }
      done += tile.count;
    }
    return outcome_;
  }

 private:
  // For elements that are their own codewords. Their loop is so short that slicing the pass, or prefetching, would cost
  // more than a tenth of it.
  template <bool kMasks>
  void runBare(uint8_t* to, const uint8_t* from, uint64_t stream, bool hasNext) {
    const uint64_t first = format_.codewordBytes(pass_.first), bytes = format_.codewordBytes(pass_.count);
    for (size_t done = 0, size = 0; done < bytes; done += size) {
      size = std::min(bytes - done, kTileBytes - (first + done) % kTileBytes);
      generate(first + done, stream, {own_, size});
      if (hasNext) generate(first + done, stream + 1, {next_, size});
      applyMasks<kMasks>(to + done, from + done, own_, next_, size);
    }
  }

  // The caller's elements are seldom cached, so fetch them while the keystream is made.
  void prefetch(const Pass& tile) const {
    for (size_t at = 0; at < tile.count * sizeOf(format_.type); at += 64) __builtin_prefetch(tile.plain + at, 0, 2);
  }

  void generate(const Pass& tile, uint16_t stream, uint8_t* pads) const {
    generate(format_.codewordBytes(tile.first), stream, {pads, format_.codewordBytes(tile.count)});
  }

  // `offset` counts the bytes of the whole vector's codewords. The counter is stored at once, so that the cipher's load
  // of it need not wait for earlier stores to reach the cache.
  void generate(uint64_t offset, uint64_t stream, Bytes pads) const {
    using Halves [[gnu::vector_size(sizeof(CounterBlock))]] = uint64_t;
    const Halves counter = {htobe64(pass_.operation), htobe64(stream << 48 | offset / sizeof(CounterBlock))};
    keys_.masks->generate(std::bit_cast<CounterBlock>(counter), pads);
  }

  void mask(const Pass& block, const uint8_t* own, const uint8_t* next) {
    if (format_.scheme >= Scheme::kHfpProduct) return maskHfp(block, own, next);
    if (format_.scheme == Scheme::kIntegerProduct) return maskProduct(block, own, next);
    // What is hashed must be what is masked, even if the caller's buffer changes meanwhile.
    if (converts_) {
      encode(block);
    } else if (format_.verified) {
      std::memcpy(codewords_, block.plain, format_.codewordBytes(block.count));
    }
    applyMasks<true>(block.codewords, converts_ || format_.verified ? codewords_ : block.plain, own, next,
                     format_.codewordBytes(block.count));
    if (format_.verified) Items<Uint128>(block.tags)[0] = tagOf(block.count);
  }

  void unmask(const Pass& block, const uint8_t* pad) {
    if (format_.scheme >= Scheme::kHfpProduct) {
      unmaskHfp(block, pad);
    } else if (format_.scheme == Scheme::kIntegerProduct) {
      unmaskProduct(block, pad);
    } else if (!converts_ && !format_.verified) {
      applyMasks<false>(block.plain, block.codewords, pad, pad, format_.codewordBytes(block.count));
    } else {
      applyMasks<false>(codewords_, block.codewords, pad, pad, format_.codewordBytes(block.count));
      if (format_.verified && (Items<Uint128>(block.tags)[0] ^ tagOf(block.count)) != 0) {
        outcome_ = Outcome::kForged;
        return;
      }
      converts_ ? decode(block) : void(std::memcpy(block.plain, codewords_, format_.codewordBytes(block.count)));
    }
    if (dividesAfterwards(format_)) {
      computeOnHost({Arithmetic::Kind::kDivide, format_.type, ReduceOp::kAvg, format_.contributors, block.plain,
                     block.plain, nullptr, block.count * sizeOf(format_.type)},
                    unit_);
    }
  }

  template <bool kMasks>
  void applyMasks(uint8_t* to, const uint8_t* from, const uint8_t* own, const uint8_t* next, size_t bytes) const {
    const auto loop = [=]<class Word>(Word, auto combine) {
      const Items<Word> results = to, values = from, owns = own, nexts = next;
#pragma omp simd
      for (size_t i = 0; i < bytes / sizeof(Word); ++i) results[i] = combine(values[i], owns[i], nexts[i]);
    };
    onVectorUnit(unit_, [&] {
      if (format_.scheme == Scheme::kIntegerXor) {
        return loop(uint8_t{}, [](auto x, auto a, auto b) { return kMasks ? x ^ a ^ b : x ^ a; });
      }
      visitWord(format_.elementBytes,
                [&](auto word) { loop(word, [](auto x, auto a, auto b) { return kMasks ? x + a - b : x - a; }); });
    });
  }

  // Gives each element its own copy of its exponent, so that one loop serves every way of agreeing on them.
  template <class Codes>
  [[gnu::always_inline]] void spreadExponents(const Pass& block) {
    const Items<typename Codes::Code> codes = block.exponents;
    const size_t count = block.count;
    if (format_.ownExponents) {
#pragma omp simd
      for (size_t i = 0; i < count; ++i) exponents_[i] = codes[i] + Codes::kBase;
      return;
    }
    for (size_t group = 0; group * kExponentGroup < count; ++group) {
      const int exponent = format_.scheme == Scheme::kFixedPoint ? format_.exponent : codes[group] + Codes::kBase;
      std::fill_n(exponents_ + group * kExponentGroup, kExponentGroup, exponent);
    }
  }

  void encode(const Pass& block) {
    onVectorUnit(unit_, [&] {
      visitCodec(format_, [&]<class Codec>(const Codec codec) INLINED {
        const Items<typename Codec::Plain> plain = block.plain;
        const Items<typename Codec::Codeword> codewords = codewords_;
        const size_t count = block.count;
        const int* const exponents = exponents_;
        if constexpr (Codec::kScales) {
          spreadExponents<typename Codec::Codes>(block);
          if (format_.scheme == Scheme::kFixedPoint && anyExceeds(codec, plain, count)) outcome_ = Outcome::kRefused;
        }
#pragma omp simd
        for (size_t i = 0; i < count; ++i) codewords[i] = codec.encode(plain[i], Codec::kScales ? exponents[i] : 0);
      });
    });
  }

  template <class Codec>
  [[gnu::always_inline]] bool anyExceeds(const Codec codec, Items<typename Codec::Plain> plain, size_t count) const {
    const int exponent = format_.exponent;
    unsigned exceeded = 0;
    for (size_t i = 0; i < count; ++i) exceeded |= codec.exceeds(plain[i], exponent);
    return exceeded != 0;
  }

  void decode(const Pass& block) {
    onVectorUnit(unit_, [&] {
      visitCodec(format_, [&]<class Codec>(const Codec codec) INLINED {
        const Items<typename Codec::Plain> plain = block.plain;
        const Items<typename Codec::Codeword> codewords = codewords_;
        const size_t count = block.count;
        const int* const exponents = exponents_;
        if constexpr (Codec::kScales) {
          spreadExponents<typename Codec::Codes>(block);
          if (format_.averages) {
#pragma omp simd
            for (size_t i = 0; i < count; ++i) plain[i] = codec.decodeAverage(codewords[i], exponents[i]);
            return;
          }
        }
#pragma omp simd
        for (size_t i = 0; i < count; ++i) plain[i] = codec.decode(codewords[i], Codec::kScales ? exponents[i] : 0);
      });
    });
  }

  // The tag of the block in codewords_.
  Uint128 tagOf(size_t elements) {
    const size_t bytes = format_.codewordBytes(elements);
    if (hashOf(format_) == Hash::kCarryless) return carrylessTag(bytes);
    if (hashOf(format_) == Hash::kWide) {
      Uint128 sum = 0;
      for (size_t j = 0; j < bytes / 8; ++j) sum += wideTerm(keys_.hash.whole[j], Items<int64_t>(codewords_)[j]);
      return sum;
    }
    Uint128 tag = 0;
    const auto loop = [&](auto codewords) {
      uint64_t low = 0, high = 0;
      for (size_t j = 0; j < elements; ++j) {
        low += narrowTerm(keys_.hash.low[j], codewords[j]);
        high += narrowTerm(keys_.hash.high[j], codewords[j]);
      }
      tag = Uint128{high} << 64 | low;
    };
    onVectorUnit(unit_, [&] {
      format_.elementBytes == 2 ? loop(Items<int16_t>(codewords_)) : loop(Items<int32_t>(codewords_));
    });
    return tag;
  }

  Uint128 carrylessTag(size_t bytes) {
    const size_t count = divideRoundingUp<size_t>(bytes, 8);
    std::fill(codewords_ + bytes, codewords_ + 8 * count, 0);
#ifdef __x86_64__
    if (unit_ != VectorUnit::kBaseline && __builtin_cpu_supports("pclmul")) {
      return hashByInstruction(keys_.hash.whole, codewords_, count);
    }
#endif
    Uint128 tag = 0;
    for (size_t j = 0; j < count; ++j) tag ^= carrylessTerm(keys_.hash.whole[j], Items<uint64_t>(codewords_)[j]);
    return tag;
  }

  void maskProduct(const Pass& block, const uint8_t* own, const uint8_t* next) const {
    onVectorUnit(unit_, [&] {
      visitIntegerProduct(format_, [&]<class Product>(Product product) INLINED {
        const Items<typename Product::Plain> plain = block.plain;
        const Items<typename Product::Codeword> codewords = block.codewords, owns = own, nexts = next;
        const size_t count = block.count;
#pragma omp simd
        for (size_t i = 0; i < count; ++i) codewords[i] = product.mask(plain[i], owns[i], nexts[i]);
      });
    });
  }

  void unmaskProduct(const Pass& block, const uint8_t* pad) const {
    onVectorUnit(unit_, [&] {
      visitIntegerProduct(format_, [&]<class Product>(Product product) INLINED {
        const Items<typename Product::Plain> plain = block.plain;
        const Items<typename Product::Codeword> codewords = block.codewords, pads = pad;
        const size_t count = block.count;
#pragma omp simd
        for (size_t i = 0; i < count; ++i) plain[i] = product.unmask(codewords[i], pads[i]);
      });
    });
  }

  [[gnu::noinline]] void maskHfp(const Pass& block, const uint8_t* own, const uint8_t* next) {
    const hfp::Masker masker(format_);
    const unsigned size = format_.elementBytes;
    for (size_t i = 0; i < block.count; ++i) {
      const uint64_t x = loadItem(block.plain, i, sizeOf(format_.type));
      if (masker.refuses(x)) outcome_ = Outcome::kRefused;
      storeItem(block.codewords, i, size, masker.mask(x, loadItem(own, i, size), loadItem(next, i, size)));
    }
  }

  [[gnu::noinline]] void unmaskHfp(const Pass& block, const uint8_t* pad) const {
    const hfp::Masker masker(format_);
    const unsigned size = format_.elementBytes;
    for (size_t i = 0; i < block.count; ++i) {
      storeItem(block.plain, i, sizeOf(format_.type),
                masker.unmask(loadItem(block.codewords, i, size), loadItem(pad, i, size)));
    }
  }

  const Pass& pass_;
  const Format format_;
  const HostKeys& keys_;
  const VectorUnit unit_;
  const bool converts_;
  const size_t blockElements_, tileElements_;
  Outcome outcome_ = Outcome::kDone;
  alignas(64) uint8_t own_[kMaxBlockBytes], next_[kMaxBlockBytes];
  alignas(64) uint8_t codewords_[kMaxBlockBytes];  // of one block, unmasked
  alignas(64) int exponents_[kBlockCodewords];
};

}  // namespace

HostKeys::HostKeys(const Keys& keys, CipherLibrary library) : masks(Ctr::create(keys.mask.key(), library)) {
  Ctr::create(keys.hash.key(), library)->generate({}, {reinterpret_cast<uint8_t*>(hash.whole), kHashKeyBytes});
  for (size_t j = 0; j < kBlockCodewords; ++j) {
    hash.low[j] = static_cast<int32_t>(hash.whole[j]);
    hash.high[j] = static_cast<int32_t>(hash.whole[j] >> 32);
  }
}

Outcome runOnHost(const Pass& pass, const HostKeys* keys, VectorUnit unit) {
  if (pass.kind == Pass::Kind::kFindExponents) {
    onVectorUnit(
        unit, [&] { visitFloat(pass.format.type, [&]<class Float>(Float) INLINED { findExponents<Float>(pass); }); });
    return Outcome::kDone;
  }
  const StandardFloatMode mode;
  return Tiles(pass, *keys, unit).run();
}

}  // namespace hushring::hear
