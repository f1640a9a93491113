#include "engine/reduce.h"

#include <algorithm>

#include "base/error.h"
#include "engine/hear/combine.h"
#include "engine/hear/hfp.h"
#include "engine/vector_unit.h"

namespace hushring {
namespace {

using Kind = Arithmetic::Kind;

struct Loop {
  template <class Function>
  [[gnu::always_inline]] void operator()(Function function) const {
    using Bits [[gnu::may_alias]] = typename Function::Bits;
    auto* const results = reinterpret_cast<Bits*>(to);
    const auto *const a = reinterpret_cast<const Bits*>(left), *const b = reinterpret_cast<const Bits*>(right);
    const size_t count = bytes / sizeof(Bits);
#pragma omp simd
    for (size_t i = 0; i < count; ++i) results[i] = function(a[i], b[i]);
  }

  void* to;
  const void *left, *right;
  size_t bytes;
};

void reduceHfp(const Arithmetic& arithmetic) {
  const hear::hfp::Reducer reducer(arithmetic.type, arithmetic.op);
  const unsigned size = sizeOf(arithmetic.type);
  for (size_t i = 0; i < arithmetic.bytes / size; ++i) {
    storeItem(arithmetic.to, i, size, reducer(loadItem(arithmetic.left, i, size), loadItem(arithmetic.right, i, size)));
  }
}

#ifdef __x86_64__

// Compilers do not vectorise with F16C's conversions, so float16's sums, products and quotients are spelt out.
[[gnu::target("avx2,f16c")]] inline void roundEightHalves(const Formula& formula, void* to, const void* left,
                                                          const void* right) {
  const __m256 a = _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(left)));
  const __m256 b = _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(right)));
  const __m256 x = formula.kind == Kind::kDivide   ? a / static_cast<float>(formula.divisor)
                   : formula.op == ReduceOp::kProd ? a * b
                                                   : a + b;
  const __m256i nan = _mm256_castps_si256(_mm256_cmp_ps(x, x, _CMP_UNORD_Q));
  const __m256 canonical = _mm256_castsi256_ps((_mm256_castps_si256(x) | nan) ^ _mm256_slli_epi32(nan, 31));
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(canonical, _MM_FROUND_TO_NEAREST_INT));
}

[[gnu::target("avx2,f16c"), gnu::flatten]] void roundHalves(const Formula formula, const Loop loop) {
  auto* to = static_cast<uint8_t*>(loop.to);
  const auto *left = static_cast<const uint8_t*>(loop.left), *right = static_cast<const uint8_t*>(loop.right);
  const size_t rest = loop.bytes % sizeof(__m128i), whole = loop.bytes - rest;
#pragma GCC unroll 2
  for (size_t i = 0; i < whole; i += sizeof(__m128i)) roundEightHalves(formula, to + i, left + i, right + i);
  if (rest == 0) return;
  __m128i a{}, b{};
  std::memcpy(&a, left + whole, rest);
  std::memcpy(&b, right + whole, rest);
  roundEightHalves(formula, &a, &a, &b);
  std::memcpy(to + whole, &a, rest);
}

bool roundsHalves(const Formula& formula) {
  return formula.type == DataType::kFloat16 && (formula.kind == Kind::kDivide || formula.op == ReduceOp::kSum ||
                                                formula.op == ReduceOp::kAvg || formula.op == ReduceOp::kProd);
}

#endif

[[gnu::always_inline]] inline void resizeHalves(const Formula formula, const Loop loop) {
  using Half [[gnu::may_alias]] = uint16_t;
  using Single [[gnu::may_alias]] = uint32_t;
  const size_t count = loop.bytes / sizeof(Single);
  if (formula.kind == Kind::kWiden) {
#pragma omp simd
    for (size_t i = 0; i < count; ++i) {
      static_cast<Single*>(loop.to)[i] = elementwise::widenHalf(static_cast<const Half*>(loop.left)[i]);
    }
    return;
  }
#pragma omp simd
  for (size_t i = 0; i < count; ++i) {
    static_cast<Half*>(loop.to)[i] =
        elementwise::averageHalves(static_cast<const Single*>(loop.left)[i], formula.divisor);
  }
}

void run(const Formula& formula, const Loop& loop, VectorUnit unit) {
  if (elementwise::resizes(formula)) return onVectorUnit(unit, [&] { resizeHalves(formula, loop); });
#ifdef __x86_64__
  if (unit != VectorUnit::kBaseline && roundsHalves(formula)) return roundHalves(formula, loop);
  // Less than a vector would be done an element at a time.
  if (loop.bytes < sizeof(__m512i)) unit = std::min(unit, VectorUnit::kAvx2);
  if (loop.bytes < sizeof(__m256i)) unit = VectorUnit::kBaseline;
#endif
  onVectorUnit(unit, [&] {
    formula.isForHear() ? hear::visitCombination(formula, loop) : elementwise::visit<uint8_t>(formula, loop);
  });
}

bool isKnown(const Arithmetic& a) {
  using enum DataType;
  if (a.kind >= Kind::kWiden || a.op >= ReduceOp::kMaxNumber) {
    if (a.type < kFloat16 || a.type > kBfloat16) return false;
    if (a.kind != Kind::kCombine) return a.op == ReduceOp::kAvg;
    return a.op < ReduceOp::kWideSum || a.op == wideSumOf(a.type);
  }
  if (static_cast<unsigned>(a.type) < kDataTypes && static_cast<unsigned>(a.op) < kReduceOps) return true;
  if (a.kind != Kind::kCombine || a.type > kLastHfp) return false;
  if (a.type >= kFirstHfp) return a.op == ReduceOp::kSum || a.op == ReduceOp::kProd;
  if (a.op == ReduceOp::kMergeExponents) return a.type == kUint8 || a.type == kUint16;
  if (a.op == ReduceOp::kSplitProduct) return a.type == kUint32 || a.type == kUint64 || a.type >= kUint16;
  return a.op == ReduceOp::kSum;
}

}  // namespace

void Arithmetic::check() const {
  if (kind == Kind::kCopy) return;
  if (!isKnown(*this)) {
    throw Error(Error::kUsage, "type ", static_cast<unsigned>(type), " or operation ", static_cast<unsigned>(op),
                " is unknown");
  }
  if ((kind != Kind::kCombine || op == ReduceOp::kWideSum) && divisor == 0)
    throw Error(Error::kUsage, "cannot divide by 0");
  if (kind == Kind::kCombine && isFloat(type) && op >= ReduceOp::kAnd && op <= ReduceOp::kXor) {
    throw Error(Error::kUsage, nameOf(op), " is for integers, not for ", nameOf(type));
  }
  const auto address = [](const uint8_t* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const size_t widest = std::max(resultSize(), operandSize());
  if ((address(to) & (resultSize() - 1)) | (bytes & (widest - 1)) |
      ((address(left) | (kind == Kind::kCombine ? address(right) : 0)) & (operandSize() - 1))) {
    throw Error(Error::kUsage, "a buffer of ", nameOf(type), " must start and end on a multiple of ", widest, " bytes");
  }
}

Arithmetic Arithmetic::slice(size_t offset, size_t count) const {
  Arithmetic piece = *this;
  piece.to += resultSize() < operandSize() ? offset / 2 : offset;
  piece.left += operandSize() < resultSize() ? offset / 2 : offset;
  if (kind == Kind::kCombine) piece.right += offset;
  piece.bytes = count;
  return piece;
}

Arithmetic Arithmetic::part(unsigned index, unsigned parts) const {
  constexpr size_t kLine = 128;
  const auto start = [&](unsigned i) { return i == parts ? bytes : bytes / kLine * i / parts * kLine; };
  return slice(start(index), start(index + 1) - start(index));
}

void computeOnHost(const Arithmetic& arithmetic) noexcept { computeOnHost(arithmetic, widestVectorUnit()); }

void computeOnHost(const Arithmetic& arithmetic, VectorUnit unit) noexcept {
  const auto& [kind, type, op, divisor, to, left, right, bytes] = arithmetic;
  if (kind == Kind::kCopy) {
    if (to != left && bytes != 0) std::memcpy(to, left, bytes);
    return;
  }
  if (type >= DataType::kFirstHfp) return reduceHfp(arithmetic);
  const Loop loop{to, left, kind == Kind::kCombine ? right : left, bytes};
  if (!isFloat(type)) return run(Formula::of(arithmetic), loop, unit);
  const StandardFloatMode mode;
  run(Formula::of(arithmetic), loop, unit);
}

}  // namespace hushring
