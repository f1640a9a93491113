// Element-wise arithmetic on buffers, as the host and the kernels both do it, bit for bit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/machine.h"

namespace hushring {

// Callers may use the first kDataTypes, numbered as in NCCL. The rest are for what HEAR sends (hear/format.h).
enum class DataType : uint8_t {
  kInt8,
  kUint8,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBfloat16,
  kUint16,
  kUint128,
  kFirstHfp,  // the ciphertexts of the four floats with gamma 0, then with 1, then with 2
  kLastHfp = kFirstHfp + 11,
};
inline constexpr unsigned kDataTypes = 10;

// Callers may use the first kReduceOps; the first five are numbered as in NCCL. The bitwise ones are for integers.
enum class ReduceOp : uint8_t {
  kSum,
  kProd,
  kMax,
  kMin,
  kAvg,
  kAnd,
  kOr,
  kXor,
  // For HEAR.
  kMergeExponents,
  kSplitProduct,
  // For floats.
  kMaxNumber,  // as NCCL's: a NaN counts only if both operands are NaN
  kMinNumber,
  kWideSum,  // of what kWiden has made, for the same divisor
};
inline constexpr unsigned kReduceOps = 8;

constexpr size_t sizeOf(DataType type) {
  constexpr uint8_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 2, 16, 2, 4, 8, 2, 4, 8, 16, 4, 4, 8, 16, 4};
  return kSizes[static_cast<unsigned>(type)];
}
constexpr bool isFloat(DataType type) {
  return (type >= DataType::kFloat16 && type <= DataType::kBfloat16) || type >= DataType::kFirstHfp;
}

constexpr const char* nameOf(DataType type) {
  constexpr const char* kNames[] = {"int8",    "uint8",   "int32",   "uint32",   "int64",  "uint64",
                                    "float16", "float32", "float64", "bfloat16", "uint16", "uint128"};
  return type >= DataType::kFirstHfp ? "HFP" : kNames[static_cast<unsigned>(type)];
}
constexpr const char* nameOf(ReduceOp op) {
  constexpr const char* kNames[] = {"sum",
                                    "prod",
                                    "max",
                                    "min",
                                    "avg",
                                    "and",
                                    "or",
                                    "xor",
                                    "merge",
                                    "split product",
                                    "max of numbers",
                                    "min of numbers",
                                    "wide sum"};
  return kNames[static_cast<unsigned>(op)];
}

// An average of floats is summed in a form that has room for the sum: float16 as float32, and the others in their own
// width, as elementwise::WideFloat says.
constexpr DataType widened(DataType type) { return type == DataType::kFloat16 ? DataType::kFloat32 : type; }
constexpr ReduceOp wideSumOf(DataType type) { return widened(type) == type ? ReduceOp::kWideSum : ReduceOp::kSum; }

// Integers wrap. Floats round to nearest even, keep subnormals whatever the thread's floating-point mode, and give
// one canonical NaN; min and max pass a NaN on and put -0 below +0. So every operation commutes exactly.
// The 16-bit floats divide as float32, which for divisors up to 8,192 is the same as rounding once.
struct Arithmetic {
  enum class Kind : uint8_t {
    kCopy,     // to = left, at any alignment
    kCombine,  // to = left op right, where avg adds
    kDivide,   // to = left / divisor; integers round towards zero
    kWiden,    // to = left, in the form in which `divisor` floats are summed for an average
    kAverage,  // to = left / divisor, from such a sum
  };

  Kind kind = Kind::kCopy;
  DataType type = DataType::kUint8;
  ReduceOp op = ReduceOp::kSum;
  uint32_t divisor = 1;
  // Aligned to the element. `to` may equal an operand of its size, and otherwise does not overlap it.
  uint8_t* to = nullptr;
  const uint8_t* left = nullptr;
  const uint8_t* right = nullptr;
  size_t bytes = 0;  // of the widest buffer

  // In bytes. They differ only where float16 is widened or averaged.
  size_t resultSize() const { return kind == Kind::kCopy ? 1 : sizeOf(kind == Kind::kWiden ? widened(type) : type); }
  size_t operandSize() const { return kind == Kind::kCopy ? 1 : sizeOf(kind == Kind::kAverage ? widened(type) : type); }
  // The `count` bytes from `offset` on, both measured in the widest buffer.
  Arithmetic slice(size_t offset, size_t count) const;

  // Throws unless the rules above are kept, apart from the one on overlap.
  void check() const;
  // One of `parts` nearly equal pieces, which may be computed at the same time.
  Arithmetic part(unsigned index, unsigned parts) const;
};

// An Arithmetic without its buffers, and with what is worked out once for all elements.
struct Formula {
  static Formula of(const Arithmetic& a) {
    if (a.kind == Arithmetic::Kind::kCopy) return {.kind = a.kind, .elementBytes = 1};
    const uint64_t reciprocal = a.kind == Arithmetic::Kind::kDivide && !isFloat(a.type) ? ~uint64_t{0} / a.divisor : 0;
    return {reciprocal, a.divisor, a.kind, a.type, a.op, static_cast<uint8_t>(sizeOf(a.type))};
  }

  bool isForHear() const {
    return type >= DataType::kUint16 || op == ReduceOp::kMergeExponents || op == ReduceOp::kSplitProduct;
  }

  uint64_t reciprocal;
  uint32_t divisor;
  Arithmetic::Kind kind;
  DataType type;
  ReduceOp op;
  uint8_t elementBytes;
};

// Runs on the calling thread. The arithmetic must satisfy Arithmetic::check().
void computeOnHost(const Arithmetic& arithmetic) noexcept;
void computeOnHost(const Arithmetic& arithmetic, VectorUnit unit) noexcept;

}  // namespace hushring
