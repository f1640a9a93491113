#include "kernels/helper/host_runner.h"

#include <cstring>

#include "base/counters.h"

namespace hushring::helper {
namespace {

using Outcome = Engine::Outcome;

constexpr size_t kSliceBytes = 512 << 10;
constexpr size_t kSliceElements = kSliceBytes / 16;  // of the widest codewords
static_assert(kSliceBytes <= kAreaBytes && kSliceElements % hear::kBlockCodewords == 0);

// One buffer of a job. With no bytes, the job has no use for it.
struct Operand {
  const uint8_t* data;
  size_t bytes;
  bool written;
};

std::array<Operand, 3> operandsOf(const Arithmetic& a) {
  const size_t elements = a.bytes / std::max(a.resultSize(), a.operandSize());
  return {{{a.to, elements * a.resultSize(), true},
           {a.left, elements * a.operandSize(), false},
           {a.right, a.kind == Arithmetic::Kind::kCombine ? a.bytes : 0, false}}};
}

std::array<Operand, kAreas> operandsOf(const hear::Pass& pass) {
  using enum hear::Pass::Kind;
  const size_t coded = pass.kind == kFindExponents ? 0 : pass.count;
  return {{{pass.plain, pass.count * sizeOf(pass.format.type), pass.kind == kUnmask},
           {pass.exponents, pass.format.exponentBytes(pass.count), pass.kind == kFindExponents},
           {pass.codewords, pass.format.codewordBytes(coded), pass.kind == kMask},
           {pass.tags, pass.format.tagBytes(coded), pass.kind == kMask}}};
}

}  // namespace

// The copies that go before one step on the CPU, and those that follow it.
class HostRunner::Transfers {
 public:
  explicit Transfers(CopyHelper& helper) : helper_(helper) {}

  // Where the CPU finds the operand: in its own place if that is host memory, else at `offset` in the shared memory.
  uint8_t* place(const Operand& operand, size_t offset, Copy::Kind write = Copy::kWrite) {
    if (operand.bytes == 0) return nullptr;
    const std::optional<CopyHelper::Reach> reach = helper_.reach(operand.data, operand.bytes);
    if (!reach) throw Error(Error::kUsage, "a buffer was deregistered while a job was using it");
    if (!reach->onDevice) return const_cast<uint8_t*>(operand.data);
    List& list = operand.written ? writes_ : reads_;
    list.copies.at(list.count++) = {operand.written ? write : Copy::kRead, reach->address, offset, operand.bytes};
    return &helper_.process().shared()[offset];
  }

  // Each operand has an area of its own.
  template <size_t kCount>
  std::array<uint8_t*, kCount> place(const std::array<Operand, kCount>& operands) {
    std::array<uint8_t*, kCount> places{};
    for (size_t i = 0; i < kCount; ++i) places[i] = place(operands[i], i * kAreaBytes);
    return places;
  }

  void read() { helper_.copy(std::span(reads_.copies).first(reads_.count)); }
  void write() { helper_.copy(std::span(writes_.copies).first(writes_.count)); }

 private:
  struct List {
    std::array<Copy, kMaxCopies> copies{};
    size_t count = 0;
  };

  CopyHelper& helper_;
  List reads_, writes_;
};

HostRunner::HostRunner(CopyHelper& helper, SlotFinder slotOf)
    : helper_(helper),
      slotOf_(std::move(slotOf)),
      host_(helper.process().shared().first(kAreaBytes), noThreads_, Exposure::kPrivate) {}

bool HostRunner::reaches(const Work& work) const {
  const auto attached = [&](const Operand& operand) {
    return operand.bytes == 0 || helper_.reach(operand.data, operand.bytes).has_value();
  };
  if (const auto* const arithmetic = std::get_if<Arithmetic>(&work)) {
    return std::ranges::all_of(operandsOf(*arithmetic), attached);
  }
  if (const auto* const pass = std::get_if<hear::Pass>(&work)) return std::ranges::all_of(operandsOf(*pass), attached);
  const Chunk& chunk = std::get<CipherWork>(work).chunk;
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    if (!attached({slotOf_(chunk, i), kStagingSlotBytes})) return false;
  }
  return attached({chunk.plain, chunk.bytes});
}

Outcome HostRunner::run(const Work& work, const Engine::Key* key, const std::atomic<bool>& stop) {
  return std::visit([&](const auto& each) { return runSlices(each, key, stop); }, work);
}

// The cipher works on copies of the staging slots, which a NIC cannot change under it. Only tag and ciphertext go back.
Outcome HostRunner::runSlices(const CipherWork& work, const Engine::Key* key, const std::atomic<bool>&) {
  const bool sealing = work.operation == Engine::Operation::kSeal;
  Transfers transfers(helper_);
  Chunk chunk = work.chunk;
  chunk.plain = transfers.place({chunk.plain, chunk.bytes, !sealing}, kAreaBytes,
                                chunk.polled ? Copy::kWriteInOrder : Copy::kWrite);
  struct Sealed {
    uint8_t *found, *own;
    size_t bytes;
  };
  std::array<Sealed, kMaxChunkSegments> segments{};
  for (uint32_t i = 0; i < chunk.segments(); ++i) {
    const size_t offset = i * kStagingSlotBytes + kSlotTagOffset, bytes = kTagBytes + chunk.segmentBytes(i);
    segments[i] = {transfers.place({slotOf_(work.chunk, i) + kSlotTagOffset, bytes, sealing}, offset),
                   &helper_.process().shared()[offset], bytes};
    chunk.stagingSlots[i] = i;
  }
  const auto copyHostSlots = [&] {
    for (const auto& [found, own, bytes] : segments) {
      if (found != own) std::memcpy(sealing ? found : own, sealing ? own : found, bytes);
    }
  };

  transfers.read();
  if (!sealing) copyHostSlots();
  const Outcome outcome = finish(host_.start(work.operation, *key, chunk, 0));
  if (outcome != Outcome::kDone) return outcome;
  if (sealing) copyHostSlots();
  transfers.write();
  count(Counter::kHelperBytes, chunk.bytes);
  return outcome;
}

Outcome HostRunner::runSlices(const Arithmetic& whole, const Engine::Key*, const std::atomic<bool>& stop) {
  for (size_t done = 0; done < whole.bytes && !stop; done += kSliceBytes) {
    Arithmetic slice = whole.slice(done, std::min(kSliceBytes, whole.bytes - done));
    Transfers transfers(helper_);
    const auto [to, left, right] = transfers.place(operandsOf(slice));
    slice.to = to, slice.left = left, slice.right = right;
    transfers.read();
    computeOnHost(slice);
    transfers.write();
    count(Counter::kHelperBytes, slice.bytes);
  }
  return Outcome::kDone;
}

Outcome HostRunner::runSlices(const hear::Pass& whole, const Engine::Key* key, const std::atomic<bool>& stop) {
  Outcome worst = Outcome::kDone;
  for (size_t done = 0; done < whole.count && !stop; done += kSliceElements) {
    hear::Pass slice = whole.slice(done, std::min(kSliceElements, whole.count - done));
    Transfers transfers(helper_);
    const auto [plain, exponents, codewords, tags] = transfers.place(operandsOf(slice));
    slice.plain = plain, slice.exponents = exponents, slice.codewords = codewords, slice.tags = tags;
    transfers.read();
    const Outcome outcome = finish(host_.start(slice, key));
    if (outcome == Outcome::kForged) return outcome;
    if (outcome != Outcome::kDone) worst = outcome;
    transfers.write();
    count(Counter::kHelperBytes, slice.count * sizeOf(slice.format.type));
  }
  return worst;
}

Outcome HostRunner::finish(std::optional<Engine::Ticket> ticket) {
  const Outcome outcome = ticket ? host_.poll(*ticket) : Outcome::kPending;
  if (outcome == Outcome::kPending) throw Error(Error::kInternal, "a host engine without threads left work undone");
  return outcome;
}

}  // namespace hushring::helper
