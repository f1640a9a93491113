// HEAR's schemes on one vector of a batch, from the same code as the host's. None is inlined, so the kernel holds each
// scheme once however many rows call it.
#pragma once

#include "engine/hear/hfp.h"
#include "engine/hear/product.h"
#include "kernels/device/arithmetic.cuh"
#include "kernels/device/hear/batch.cuh"

namespace hushring::device {

using hear::Uint128;

__device__ inline Uint128 widen(uint4 v) { return Uint128{highHalf(v)} << 64 | lowHalf(v); }
__device__ inline uint4 split(Uint128 x) { return fromHalves(x, x >> 64); }

template <class T>
__device__ inline T item(uint4 v, unsigned index) {
  return widen(v) >> 8 * sizeof(T) * index;
}

// The vector of Ts, one for each Codeword, that `make` gives for the indices.
template <class T, class Codeword, class Make>
__device__ inline uint4 gather(Make make) {
  Uint128 all = 0;
#pragma unroll
  for (unsigned i = 0; i < sizeof(uint4) / sizeof(Codeword); ++i)
    all |= Uint128{static_cast<T>(make(i))} << 8 * sizeof(T) * i;
  return split(all);
}

__device__ __noinline__ inline uint4 firstBytes(uint4 v, int bytes) {
  return bytes >= 16 ? v : split(widen(v) & ((Uint128{1} << 8 * bytes) - 1));
}

// Adds or subtracts masks codeword by codeword, or XORs them.
template <bool kAdds>
__device__ inline void applyMasks(PackedFormat format, Rows& rows, const Rows& masks) {
  const bool xors = format.scheme() == hear::Scheme::kIntegerXor;
  if (format.elementBytes() == 4 && !xors) {  // the usual case, in a fifth of the instructions
#pragma unroll
    for (unsigned row = 0; row < kBatchRows; ++row) {
      const uint4 a = rows[row], b = masks[row];
      rows[row] =
          kAdds ? uint4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w} : uint4{a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w};
    }
    return;
  }
  // Carries stop at these bits.
  const uint32_t word = xors                         ? ~0U
                        : format.elementBytes() == 1 ? 0x80808080
                        : format.elementBytes() == 2 ? 0x80008000
                                                     : 0;
  const auto half = [tops = join(word, word)](uint64_t a, uint64_t b) {
    return kAdds ? ((a & ~tops) + (b & ~tops)) ^ ((a ^ b) & tops) : ((a | tops) - (b & ~tops)) ^ ((a ^ ~b) & tops);
  };
#pragma unroll
  for (unsigned row = 0; row < kBatchRows; ++row) {
    rows[row] =
        fromHalves(half(lowHalf(rows[row]), lowHalf(masks[row])), half(highHalf(rows[row]), highHalf(masks[row])));
  }
}

// `codes` has each element's code, or the one that they share, or else the caller's exponent.
template <class Codec>
__device__ inline int exponentOf(const hear::Format& format, uint64_t codes, unsigned index) {
  if constexpr (Codec::kScales) {
    using Codes = typename Codec::Codes;
    if (format.ownExponents) return item<typename Codes::Code>(fromHalves(codes, 0), index) + Codes::kBase;
    return static_cast<int>(codes) + (format.scheme == hear::Scheme::kFixedPoint ? 0 : Codes::kBase);
  }
  return 0;
}

// The vector's own codes, or the largest that its elements ask of their group.
__device__ __noinline__ inline uint64_t findCodes(PackedFormat format, uint4 plain) {
  uint64_t codes = 0;
  hear::visitFloat(format.type(), [&]<class Float>(Float) {
    using Bits = typename Float::Bits;
    using Codes = hear::ExponentCodes<Float>;
    if (format.ownExponents()) {
      codes = lowHalf(gather<typename Codes::Code, Bits>([&](unsigned i) { return Codes::own(item<Bits>(plain, i)); }));
      return;
    }
    Bits largest = 0;
#pragma unroll
    for (unsigned i = 0; i < sizeof plain / sizeof(Bits); ++i) {
      const Bits magnitude = item<Bits>(plain, i) & elementwise::kMagnitude<Bits>;
      largest = magnitude > largest ? magnitude : largest;
    }
    codes = Codes::shared(largest);
  });
  return codes;
}

__device__ __noinline__ inline uint4 encode(PackedFormat packed, uint4 plain, uint64_t codes, uint32_t* fault) {
  const hear::Format format = packed.unpack();
  uint4 codewords;
  hear::visitCodec(format, [&]<class Codec>(Codec codec) {
    using Plain = typename Codec::Plain;
    using Codeword = typename Codec::Codeword;
    codewords = gather<Codeword, Codeword>(
        [&](unsigned i) { return codec.encode(item<Plain>(plain, i), exponentOf<Codec>(format, codes, i)); });
    if constexpr (Codec::kScales) {
      if (format.scheme != hear::Scheme::kFixedPoint) return;
      bool exceeds = false;
#pragma unroll
      for (unsigned i = 0; i < sizeof plain / sizeof(Codeword); ++i)
        exceeds |= codec.exceeds(item<Plain>(plain, i), codes);
      if (exceeds) storeRelaxed(fault, kRefusedFault);
    }
  });
  return codewords;
}

__device__ __noinline__ inline uint4 decode(PackedFormat packed, uint4 codewords, uint64_t codes) {
  const hear::Format format = packed.unpack();
  uint4 plain;
  hear::visitCodec(format, [&]<class Codec>(Codec codec) {
    using Codeword = typename Codec::Codeword;
    if constexpr (Codec::kScales) {
      if (format.averages) {
        plain = gather<typename Codec::Plain, Codeword>([&](unsigned i) {
          return codec.decodeAverage(item<Codeword>(codewords, i), exponentOf<Codec>(format, codes, i));
        });
        return;
      }
    }
    plain = gather<typename Codec::Plain, Codeword>(
        [&](unsigned i) { return codec.decode(item<Codeword>(codewords, i), exponentOf<Codec>(format, codes, i)); });
  });
  return plain;
}

// For integers, which do not average as they decode. With its own copy of the division, unmasking need not leave
// registers for all the other operations.
__device__ __noinline__ inline uint4 average(PackedFormat format, uint4 sums) {
  return GroupArithmetic::applyInline(
      {~uint64_t{0} / format.contributors(), format.contributors(), Arithmetic::Kind::kDivide, format.type()}, sums,
      {});
}

// Takes the lowest `bytes` of a vector away.
__device__ inline Uint128 popItem(uint4& v, unsigned bytes) {
  const Uint128 all = widen(v);
  v = split(all >> 4 * bytes >> 4 * bytes);
  return all;
}

// The next two are for the schemes whose masks multiply.
__device__ __noinline__ inline uint4 multiplyByMasks(PackedFormat packed, uint4 plain, uint4 own, uint4 next,
                                                     uint32_t* fault) {
  const hear::Format format = packed.unpack();
  if (format.scheme == hear::Scheme::kIntegerProduct) {
    hear::visitIntegerProduct(format, [&]<class Product>(Product product) {
      using Codeword = typename Product::Codeword;
      plain = gather<Codeword, Codeword>([&](unsigned i) {
        return product.mask(item<typename Product::Plain>(plain, i), item<Codeword>(own, i), item<Codeword>(next, i));
      });
    });
    return plain;
  }
  const unsigned size = packed.plainBytes(), bytes = format.elementBytes;
  Uint128 codewords = 0;
#pragma unroll 1
  for (unsigned at = 0; at < sizeof codewords; at += bytes) {
    const hear::hfp::Masker masker(format);
    const uint64_t x = static_cast<uint64_t>(popItem(plain, size)) & ~uint64_t{0} >> (64 - 8 * size);
    if (masker.refuses(x)) storeRelaxed(fault, kRefusedFault);
    codewords |= masker.mask(x, popItem(own, bytes), popItem(next, bytes)) << 8 * at;
  }
  return split(codewords);
}

__device__ __noinline__ inline uint4 divideByMask(PackedFormat packed, uint4 codewords, uint4 pad) {
  const hear::Format format = packed.unpack();
  if (format.scheme == hear::Scheme::kIntegerProduct) {
    hear::visitIntegerProduct(format, [&]<class Product>(Product product) {
      using Codeword = typename Product::Codeword;
      codewords = gather<typename Product::Plain, Codeword>(
          [&](unsigned i) { return product.unmask(item<Codeword>(codewords, i), item<Codeword>(pad, i)); });
    });
    return codewords;
  }
  const unsigned bytes = format.elementBytes;
  Uint128 plain = 0;
#pragma unroll 1
  for (unsigned i = 0; i * bytes < sizeof codewords; ++i) {
    plain |= Uint128{hear::hfp::Masker(format).unmask(popItem(codewords, bytes), popItem(pad, bytes))}
             << 8 * packed.plainBytes() * i;
  }
  return split(plain);
}

}  // namespace hushring::device
