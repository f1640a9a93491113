// Formats, inputs and whole masked allreduces for the tests of HEAR, on the host and in the kernel.
#pragma once

#include "base/text.h"
#include "engine/hear/host.h"
#include "harness/native/float_format.h"

namespace hushring::testing {

using Buffer = std::vector<uint8_t>;
using Floats = hear::Options::Floats;
using PassKind = hear::Pass::Kind;

inline constexpr DataType kFloatTypes[] = {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat32,
                                           DataType::kFloat64};

inline hear::Format formatOf(DataType type, ReduceOp op, unsigned contributors, const hear::Options& options = {}) {
  const hear::Choice choice = hear::choose(type, op, contributors, options);
  if (!choice.format) throw std::runtime_error(choice.refusal);
  return *choice.format;
}

// Every format that three contributors can get, and the wider codewords that three hundred need.
inline std::vector<hear::Format> everyFormat() {
  std::vector<hear::Format> all;
  for (const unsigned contributors : {3, 300}) {
    for (unsigned type = 0; type < kDataTypes; ++type) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAvg, ReduceOp::kProd, ReduceOp::kXor}) {
        for (unsigned options = 0; options < 2 * 5 * 3; ++options) {
          std::optional<hear::Format> format =
              hear::choose(DataType(type), op, contributors,
                           {options % 2 == 1, Floats(options / 2 % 5), 3, options / 10})
                  .format;
          if (!format) continue;
          hear::Format few = *format;
          few.contributors = 3;
          if (std::ranges::count(all, few) + std::ranges::count(all, *format) == 0) all.push_back(*format);
        }
      }
    }
  }
  return all;
}

inline std::string describe(const hear::Format& f) {
  return concat(nameOf(f.scheme), " of ", f.contributors, " ", nameOf(f.type), " in ", unsigned{f.elementBytes},
                " bytes", f.verified ? ", verified" : "", f.averages ? ", averaged" : "",
                f.ownExponents ? ", own exponents" : "", ", gamma ", unsigned{f.gamma});
}

inline hear::Keys hearKeys(uint8_t seed, Cipher cipher = Cipher::kAes128Gcm) {
  Secret secret;
  secret.fill(seed);
  return hear::KeySequence(secret, cipher).next();
}

inline uint64_t elementOf(const Buffer& buffer, DataType type, size_t index) {
  uint64_t bits = 0;
  std::memcpy(&bits, &buffer.at(index * sizeOf(type)), sizeOf(type));
  return bits;
}

inline void setElement(Buffer& buffer, DataType type, size_t index, uint64_t bits) {
  std::memcpy(&buffer.at(index * sizeOf(type)), &bits, sizeOf(type));
}

inline Buffer floatsOf(DataType type, const std::vector<double>& values) {
  Buffer buffer(values.size() * sizeOf(type));
  for (size_t i = 0; i < values.size(); ++i) setElement(buffer, type, i, FloatFormat(type).encode(values[i]));
  return buffer;
}

// Inputs that no scheme refuses: integers with any number of trailing zeros, and floats below 4.
inline Buffer tameInput(DataType type, size_t count, std::mt19937_64& random) {
  Buffer buffer(count * sizeOf(type));
  const uint64_t binadeBit = uint64_t{1} << fractionBits(type), four = FloatFormat(type).encode(4);
  for (size_t i = 0; i < count; ++i) {
    const uint64_t sign = random() % 2 << (8 * sizeOf(type) - 1);
    setElement(buffer, type, i,
               isFloat(type) ? sign | (four - 1 - random() % (6 * binadeBit))
                             : random() << (i % 4 ? 0 : random() % (8 * sizeOf(type))));
  }
  return buffer;
}

inline void combineInto(Buffer& total, const Buffer& other, hear::Combination how) {
  const Arithmetic arithmetic{
      Arithmetic::Kind::kCombine, how.type, how.op, 1, total.data(), total.data(), other.data(), total.size()};
  arithmetic.check();
  computeOnHost(arithmetic);
}

// What one contributor sends, or the total of all.
struct Masked {
  Masked(const hear::Format& format, size_t count)
      : exponents(format.exponentBytes(count)), codewords(format.codewordBytes(count)), tags(format.tagBytes(count)) {}

  Buffer exponents, codewords, tags;
};

// One operation, on the host.
struct MaskedAllreduce {
  Engine::Outcome run(PassKind kind, unsigned contributor, const Buffer& plain, Masked& masked) const {
    const hear::Pass pass{kind,
                          format,
                          static_cast<uint16_t>(contributor),
                          operation,
                          first,
                          plain.size() / sizeOf(format.type),
                          const_cast<uint8_t*>(plain.data()),
                          masked.exponents.data(),
                          masked.codewords.data(),
                          masked.tags.data()};
    pass.check();
    return hear::runOnHost(pass, &keys, unit);
  }

  // Agrees on the exponents first. There may be fewer inputs than contributors.
  std::vector<Masked> mask(const std::vector<Buffer>& inputs) const {
    std::vector<Masked> all(inputs.size(), {format, inputs[0].size() / sizeOf(format.type)});
    for (size_t i = 0; i < inputs.size() && format.scheme == hear::Scheme::kFloatSum; ++i) {
      run(PassKind::kFindExponents, i, inputs[i], all[i]);
      combineInto(all[0].exponents, all[i].exponents, format.exponents());
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      all[i].exponents = all[0].exponents;
      if (run(PassKind::kMask, i, inputs[i], all[i]) != Engine::Outcome::kDone) throw std::range_error("refused");
    }
    return all;
  }

  Masked combine(const std::vector<Masked>& all) const {
    Masked total = all[0];
    for (size_t i = 1; i < all.size(); ++i) {
      combineInto(total.codewords, all[i].codewords, format.codewords());
      combineInto(total.tags, all[i].tags, format.tags());
    }
    return total;
  }

  Buffer unmask(Masked total) const {
    Buffer result(total.codewords.size() / format.elementBytes * sizeOf(format.type));
    if (run(PassKind::kUnmask, 0, result, total) != Engine::Outcome::kDone) throw std::runtime_error("forged");
    return result;
  }

  Buffer operator()(const std::vector<Buffer>& inputs) const { return unmask(combine(mask(inputs))); }

  hear::Format format;
  const hear::HostKeys& keys;
  uint64_t operation = 1, first = 0;
  VectorUnit unit = widestVectorUnit();
};

}  // namespace hushring::testing
