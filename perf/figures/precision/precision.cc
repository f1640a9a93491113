// Prints, as CSV, the error of each of HEAR's float schemes against MPFR's exact result. Inputs and keys are seeded.
#include <mpfr.h>

#include <cstdio>
#include <random>
#include <vector>

#include "base/error.h"
#include "engine/hear/host.h"

namespace hushring::perf {
namespace {

using Buffer = std::vector<uint8_t>;
using Floats = hear::Options::Floats;
using Kind = hear::Pass::Kind;

constexpr unsigned kRanks = 8;
constexpr size_t kCount = 16 << 10;
constexpr mpfr_prec_t kExactBits = 1024;  // more than eight factors of 53 bits, or these terms' whole range
constexpr int kFixedExponent = 1;         // eight standard deviations

void combineInto(Buffer& total, const Buffer& other, hear::Combination how) {
  computeOnHost(
      {Arithmetic::Kind::kCombine, how.type, how.op, 1, total.data(), total.data(), other.data(), total.size()});
}

class Experiment {
 public:
  // Terms are normal with a deviation of 1/4, and factors are e to that power.
  Experiment(DataType type, ReduceOp op) : type_(type), op_(op) {
    std::mt19937_64 random(1);
    std::normal_distribution normal(0.0, 0.25);
    for (Buffer& input : inputs_) {
      input.resize(kCount * sizeOf(type));
      for (size_t i = 0; i < kCount; ++i)
        store(input, i, op == ReduceOp::kSum ? normal(random) : std::exp(normal(random)));
    }
  }

  void reportPlain() const {
    Buffer total = inputs_[0];
    for (unsigned rank = 1; rank < kRanks; ++rank) combineInto(total, inputs_[rank], {type_, op_});
    report("plain", 0, total);
  }

  void reportMasked(const char* name, Floats floats, unsigned gamma = 0) {
    const hear::Choice choice = hear::choose(type_, op_, kRanks, {false, floats, kFixedExponent, gamma});
    if (!choice.format) throw Error(Error::kInternal, choice.refusal);
    const hear::Format& format = *choice.format;
    Buffer exponents(format.exponentBytes(kCount)), ownExponents = exponents;
    Buffer total(format.codewordBytes(kCount)), codewords = total, result = inputs_[0];
    const auto run = [&](Kind kind, uint16_t rank, Buffer& plain, Buffer& codes, Buffer& masked) {
      const hear::Pass pass{kind, format, rank, 0, 0, kCount, plain.data(), codes.data(), masked.data()};
      if (hear::runOnHost(pass, &keys_) != Engine::Outcome::kDone)
        throw Error(Error::kInternal, name, " refused a value");
    };
    for (unsigned rank = 0; rank < kRanks && !exponents.empty(); ++rank) {
      run(Kind::kFindExponents, rank, inputs_[rank], ownExponents, codewords);
      combineInto(exponents, ownExponents, format.exponents());
    }
    for (unsigned rank = 0; rank < kRanks; ++rank) {
      run(Kind::kMask, rank, inputs_[rank], exponents, rank == 0 ? total : codewords);
      if (rank != 0) combineInto(total, codewords, format.codewords());
    }
    run(Kind::kUnmask, 0, result, exponents, total);
    report(name, gamma, result);
  }

 private:
  void store(Buffer& buffer, size_t index, double x) const {
    hear::visitFloat(type_, [&]<class Float>(Float) {
      const auto bits = Float::narrow(x);
      std::memcpy(&buffer[index * sizeof bits], &bits, sizeof bits);
    });
  }
  double load(const Buffer& buffer, size_t index) const {
    double x = 0;
    hear::visitFloat(type_, [&]<class Float>(Float) {
      typename Float::Bits bits;
      std::memcpy(&bits, &buffer[index * sizeof bits], sizeof bits);
      x = Float::widen(bits);
    });
    return x;
  }

  // The root mean square of the errors, over that of the exact results.
  void report(const char* name, unsigned gamma, const Buffer& result) const {
    MPFR_DECL_INIT(exact, kExactBits);
    double errors = 0, values = 0;
    for (size_t i = 0; i < kCount; ++i) {
      mpfr_set_d(exact, op_ == ReduceOp::kSum ? 0 : 1, MPFR_RNDN);
      for (const Buffer& input : inputs_) {
        const int rounded = (op_ == ReduceOp::kSum ? mpfr_add_d : mpfr_mul_d)(exact, exact, load(input, i), MPFR_RNDN);
        if (rounded != 0) throw Error(Error::kInternal, "the reference is not exact");
      }
      values += std::pow(mpfr_get_d(exact, MPFR_RNDN), 2);
      mpfr_sub_d(exact, exact, load(result, i), MPFR_RNDN);
      errors += std::pow(mpfr_get_d(exact, MPFR_RNDN), 2);
    }
    std::printf("%s,%s,%s,%u,%u,%.4g\n", nameOf(type_), nameOf(op_), name, gamma, kRanks, std::sqrt(errors / values));
  }

  DataType type_;
  ReduceOp op_;
  std::array<Buffer, kRanks> inputs_;
  hear::HostKeys keys_{hear::KeySequence({}, Cipher::kAes128Gcm).next()};
};

void reportAll() {
  std::puts("type,op,scheme,gamma,ranks,error");
  for (const DataType type : {DataType::kBfloat16, DataType::kFloat16, DataType::kFloat32, DataType::kFloat64}) {
    Experiment sum(type, ReduceOp::kSum), product(type, ReduceOp::kProd);
    sum.reportPlain();
    sum.reportMasked("own exponents", Floats::kOwnExponents);
    sum.reportMasked("shared exponents", Floats::kSharedExponents);
    sum.reportMasked("fixed point", Floats::kFixedPoint);
    product.reportPlain();
    for (unsigned gamma = 0; gamma <= hear::kMaxGamma; ++gamma) {
      sum.reportMasked("HFP v1", Floats::kHfp, gamma);
      sum.reportMasked("HFP v2", Floats::kHfpV2, gamma);
      product.reportMasked("HFP", Floats::kHfp, gamma);
    }
  }
}

}  // namespace
}  // namespace hushring::perf

int main() try {
  hushring::perf::reportAll();
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "float_errors: %s\n", error.what());
  return 1;
}
