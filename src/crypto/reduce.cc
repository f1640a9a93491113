#include "crypto/reduce.h"

#include <algorithm>

#include "base/error.h"
#include "crypto/elementwise.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace hushring {
namespace {

using Kind = Arithmetic::Kind;

// Rounds to nearest, keeps subnormals and traps nothing, for as long as it lives. Writing the register is slow, and
// seldom needed.
class StandardFloatMode {
 public:
  StandardFloatMode() {
    if (differs()) write(kStandard);
  }
  ~StandardFloatMode() {
    if (differs()) write(saved_);
  }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80, kStatusFlags = 0x3f;
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kStandard = 0, kStatusFlags = 0;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" ::"r"(mode) : "memory"); }
#else
#error "Hushring runs on x86-64 and AArch64"
#endif

  bool differs() const { return (saved_ & ~kStatusFlags) != kStandard; }

  const uint64_t saved_ = read();
};

// Compiled once for each vector unit, by being inlined into the functions below.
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

// Never inlined, so that no arithmetic can move across a change of mode.
[[gnu::noinline]] void runBaseline(const Formula& formula, const Loop& loop) {
  elementwise::visit<uint8_t>(formula, loop);
}

#ifdef __x86_64__

[[gnu::target("avx2")]] void runAvx2(const Formula& formula, const Loop& loop) {
  elementwise::visit<uint8_t>(formula, loop);
}
[[gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] void runAvx512(const Formula& formula, const Loop& loop) {
  elementwise::visit<uint8_t>(formula, loop);
}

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

void run(const Formula& formula, const Loop& loop, [[maybe_unused]] VectorUnit unit) {
#ifdef __x86_64__
  if (unit != VectorUnit::kBaseline) {
    if (roundsHalves(formula)) return roundHalves(formula, loop);
    // Less than a vector would be done an element at a time.
    if (unit == VectorUnit::kAvx512 && loop.bytes >= sizeof(__m512i)) return runAvx512(formula, loop);
    if (loop.bytes >= sizeof(__m256i)) return runAvx2(formula, loop);
  }
#endif
  runBaseline(formula, loop);
}

}  // namespace

void Arithmetic::check() const {
  if (kind == Kind::kCopy) return;
  if (static_cast<unsigned>(type) >= kDataTypes || static_cast<unsigned>(op) >= kReduceOps) {
    throw Error(Error::kUsage, "type ", static_cast<unsigned>(type), " or operation ", static_cast<unsigned>(op),
                " is unknown");
  }
  if (kind == Kind::kDivide && divisor == 0) throw Error(Error::kUsage, "cannot divide by 0");
  if (kind == Kind::kCombine && isFloat(type) && op >= ReduceOp::kAnd) {
    throw Error(Error::kUsage, nameOf(op), " is for integers, not for ", nameOf(type));
  }
  const auto address = [](const uint8_t* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  if ((address(to) | address(left) | (kind == Kind::kCombine ? address(right) : 0) | bytes) & (sizeOf(type) - 1)) {
    throw Error(Error::kUsage, "a buffer of ", nameOf(type), " must start and end on a multiple of ", sizeOf(type),
                " bytes");
  }
}

Arithmetic Arithmetic::part(unsigned index, unsigned parts) const {
  constexpr size_t kLine = 128;
  const auto start = [&](unsigned i) { return i == parts ? bytes : bytes / kLine * i / parts * kLine; };
  Arithmetic piece = *this;
  const size_t offset = start(index);
  piece.to += offset;
  piece.left += offset;
  if (kind == Kind::kCombine) piece.right += offset;
  piece.bytes = start(index + 1) - offset;
  return piece;
}

VectorUnit widestVectorUnit() noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {  // every such processor has F16C
    const bool avx512 =
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return avx512 ? VectorUnit::kAvx512 : VectorUnit::kAvx2;
  }
#endif
  return VectorUnit::kBaseline;
}

void computeOnHost(const Arithmetic& arithmetic) noexcept { computeOnHost(arithmetic, widestVectorUnit()); }

void computeOnHost(const Arithmetic& arithmetic, VectorUnit unit) noexcept {
  const auto& [kind, type, op, divisor, to, left, right, bytes] = arithmetic;
  if (kind == Kind::kCopy) {
    if (to != left && bytes != 0) std::memcpy(to, left, bytes);
    return;
  }
  const Loop loop{to, left, kind == Kind::kCombine ? right : left, bytes};
  if (!isFloat(type)) return run(Formula::of(arithmetic), loop, unit);
  const StandardFloatMode mode;
  run(Formula::of(arithmetic), loop, unit);
}

}  // namespace hushring
