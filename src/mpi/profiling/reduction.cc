#include "mpi/profiling/reduction.h"

#include "mpi/profiling/errors.h"

namespace hushring::mpi {

bool Reduction::direct() const {
  if (scattersInPlace() && call_.inputDevice != kHost) return false;
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(call_.input) | reinterpret_cast<uintptr_t>(call_.output);
  return call_.arithmetic.conversion == Arithmetic::Conversion::kNone &&
         addresses % call_.arithmetic.numberBytes == 0 && call_.inputDevice == call_.outputDevice &&
         (call_.inputDevice == kHost || call_.inputDevice == team_->device);
}

void Reduction::prepare() {
  const Arithmetic& arithmetic = call_.arithmetic;
  const size_t inputCount = call_.count * (call_.scatters ? team_->size : 1);
  const size_t convertedBytes = arithmetic.numbers * arithmetic.numberBytes;
  const auto allocated = [&](std::unique_ptr<uint8_t[]>& buffer, size_t each) {
    if (!buffer) buffer = std::make_unique_for_overwrite<uint8_t[]>(inputCount * each);
    return buffer.get();
  };
  input_ = static_cast<const uint8_t*>(call_.input);
  output_ = static_cast<uint8_t*>(call_.output);
  if (!direct()) {
    input_ = output_ = allocated(elements_, arithmetic.elementBytes);
    copyBytes(output_, call_.input, inputCount * arithmetic.elementBytes);
  } else if (scattersInPlace()) {
    elements_ = std::make_unique_for_overwrite<uint8_t[]>(call_.count * arithmetic.elementBytes);
    output_ = elements_.get();
  }
  if (arithmetic.conversion != Arithmetic::Conversion::kNone) {
    input_ = output_ = allocated(numbers_, convertedBytes);
    arithmetic.toNumbers(elements_.get(), output_, inputCount);
  }
  // In place, the C API leaves a rank's block where it was.
  if (call_.scatters && input_ == output_) output_ += team_->rank * call_.count * convertedBytes;
}

void Reduction::conclude() {
  const uint8_t* result = output_;
  if (numbers_) {
    call_.arithmetic.toElements(output_, elements_.get(), call_.count);
    result = elements_.get();
  }
  if (result != call_.output) copyBytes(call_.output, result, call_.count * call_.arithmetic.elementBytes);
}

void Reduction::run() {
  prepare();
  const Arithmetic& arithmetic = call_.arithmetic;
  const auto collective = call_.scatters ? hushring_reduce_scatter : hushring_allreduce;
  check(collective(team_->handle.get(), input_, output_, call_.count * arithmetic.numbers, arithmetic.type,
                   arithmetic.op, nullptr));
  conclude();
}

void Reduction::start() {
  prepare();
  const Arithmetic& arithmetic = call_.arithmetic;
  check(hushring_iallreduce(team_->handle.get(), input_, output_, call_.count * arithmetic.numbers, arithmetic.type,
                            arithmetic.op, nullptr, &request_));
}

bool Reduction::advance(bool waits) {
  int done = 1;
  check(waits ? hushring_wait(&request_, nullptr) : hushring_test(&request_, &done, nullptr));
  if (done) conclude();
  return done;
}

}  // namespace hushring::mpi
