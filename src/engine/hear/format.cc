#include "engine/hear/format.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "engine/hear/hfp.h"

namespace hushring::hear {
namespace {

using Floats = Options::Floats;

constexpr const char* kNeedsMoreThanAnAdder = "the reducer only adds integers";

Choice refuse(const char* why) { return {.refusal = why}; }

DataType unsignedOf(unsigned bytes) {
  constexpr DataType kTypes[] = {DataType::kUint8, DataType::kUint16, DataType::kUint32, DataType::kUint64,
                                 DataType::kUint128};
  return kTypes[std::countr_zero(bytes)];
}

Choice chooseForIntegers(Format format, ReduceOp op, const Options& options) {
  if (op == ReduceOp::kXor) {
    format.scheme = Scheme::kIntegerXor;
    return options.plainAdder ? refuse(kNeedsMoreThanAnAdder) : Choice{format};
  }
  const bool bytes = format.elementBytes == 1;
  if (op == ReduceOp::kProd) {
    if (options.verify) return refuse("a product cannot be verified");
    if (options.plainAdder) return refuse(kNeedsMoreThanAnAdder);
    format.scheme = Scheme::kIntegerProduct;
    // Half a codeword must hold the count of all factors' trailing zeros.
    format.elementBytes *= bytes && 8 * format.contributors > 255 ? 4 : 2;
    return {format};
  }
  format.scheme = Scheme::kIntegerSum;
  if (options.verify) format.elementBytes *= bytes && format.contributors > 256 ? 4 : 2;
  if (options.plainAdder) format.elementBytes = std::max<uint8_t>(format.elementBytes, 4);
  return {format};
}

Choice chooseHfp(Format format, ReduceOp op, const Options& options) {
  if (options.verify) return refuse("HFP cannot be verified");
  if (options.plainAdder) return refuse(kNeedsMoreThanAnAdder);
  format.scheme = op == ReduceOp::kProd            ? Scheme::kHfpProduct
                  : options.floats == Floats::kHfp ? Scheme::kHfpSumV1
                                                   : Scheme::kHfpSumV2;
  format.gamma = options.gamma;
  if (options.gamma > 0) format.elementBytes *= 2;
  return {format};
}

Choice chooseForFloats(Format format, ReduceOp op, const Options& options) {
  if (op == ReduceOp::kXor) return refuse("xor is for integers");
  if (options.floats >= Floats::kHfp) return chooseHfp(format, op, options);
  if (op == ReduceOp::kProd) return refuse("only HFP masks a product of floats");

  const hfp::Ieee ieee = hfp::Ieee::of(format.type);
  const unsigned bits = 1 + std::bit_width(format.contributors - 1U) + ieee.fractionBits + 1;
  if (bits > 64) return refuse("a 64-bit codeword has no room for a sum of so many float64 values");
  format.elementBytes = std::max(std::bit_ceil(bits) / 8, options.plainAdder ? 4U : 2U);
  if (options.floats == Floats::kFixedPoint) {
    format.scheme = Scheme::kFixedPoint;
    format.exponent = std::clamp(options.exponent, 1 - ieee.bias() - ieee.fractionBits, ieee.bias() + 1);
  } else {
    format.scheme = Scheme::kFloatSum;
    format.ownExponents = options.floats == Floats::kOwnExponents;
  }
  return {format};
}

}  // namespace

const char* nameOf(Scheme scheme) {
  constexpr const char* kNames[] = {"integer sum", "integer xor", "integer product", "float sum",
                                    "fixed point", "HFP product", "HFP sum v1",      "HFP sum v2"};
  return kNames[static_cast<unsigned>(scheme)];
}

Combination Format::exponents() const { return {unsignedOf(codeBytes()), ReduceOp::kMergeExponents}; }

Combination Format::codewords() const {
  if (scheme == Scheme::kIntegerXor) return {unsignedOf(elementBytes), ReduceOp::kXor};
  if (scheme == Scheme::kIntegerProduct) return {unsignedOf(elementBytes), ReduceOp::kSplitProduct};
  if (isAdditive(*this)) return {unsignedOf(std::min<unsigned>(elementBytes, 8)), ReduceOp::kSum};
  const int index = 4 * gamma + static_cast<int>(type) - static_cast<int>(DataType::kFloat16);
  return {static_cast<DataType>(static_cast<int>(DataType::kFirstHfp) + index),
          scheme == Scheme::kHfpSumV1 ? ReduceOp::kSum : ReduceOp::kProd};
}

Combination Format::tags() const {
  if (scheme == Scheme::kIntegerXor) return {DataType::kUint64, ReduceOp::kXor};
  return {elementBytes < 8 ? DataType::kUint64 : DataType::kUint128, ReduceOp::kSum};
}

Choice choose(DataType type, ReduceOp op, unsigned contributors, const Options& options) {
  if (static_cast<unsigned>(type) >= kDataTypes || static_cast<unsigned>(op) >= kReduceOps) {
    throw Error(Error::kUsage, "type ", static_cast<unsigned>(type), " or operation ", static_cast<unsigned>(op),
                " is unknown");
  }
  if (options.gamma > kMaxGamma) throw Error(Error::kUsage, "gamma must be 0 to ", kMaxGamma, ", not ", options.gamma);
  if (options.exponent < kLeastExponent || options.exponent > kGreatestExponent) {
    throw Error(Error::kUsage, "a fixed point's exponent must be ", kLeastExponent, " to ", kGreatestExponent, ", not ",
                options.exponent);
  }
  if (op == ReduceOp::kMax || op == ReduceOp::kMin || op == ReduceOp::kAnd || op == ReduceOp::kOr) {
    return refuse("the operation has no inverse to unmask with");
  }
  static_assert(kMaxContributors == 4096);
  if (contributors == 0 || contributors > kMaxContributors) return refuse("masks serve 1 to 4096 contributors");

  const Format format{.type = type,
                      .elementBytes = static_cast<uint8_t>(sizeOf(type)),
                      .verified = options.verify,
                      .averages = op == ReduceOp::kAvg,
                      .contributors = static_cast<uint16_t>(contributors)};
  return isFloat(type) ? chooseForFloats(format, op, options) : chooseForIntegers(format, op, options);
}

}  // namespace hushring::hear
