#include "coll/run/masker.h"

#include <algorithm>

#include "base/counters.h"
#include "base/serial.h"

namespace hushring::hear {
namespace {

Secret keyOfMasker(const Secret& groupKey, unsigned index) {
  Secret key;
  hkdfExpand(groupKey, asBytes(concat("hushring hear lane ", index)), key);
  return key;
}

uint32_t conceal(uint32_t tag, const Secret& key) {
  std::array<uint8_t, sizeof tag> concealed;
  hkdfExpand(key, asBytes(concat("hushring hear tag ", tag)), concealed);
  return Reader(concealed).number<uint32_t>();
}

std::shared_ptr<uint8_t> allocatePool(const Group& group, uint64_t bytes) {
  return group.gpu() ? group.gpu()->allocateMapped(bytes) : allocateOnHost(bytes);
}

bool within(ConstBytes part, ConstBytes whole) {
  const uintptr_t offset = reinterpret_cast<uintptr_t>(part.data()) - reinterpret_cast<uintptr_t>(whole.data());
  return offset <= whole.size() && part.size() <= whole.size() - offset;
}

}  // namespace

Masker::Masker(Group& group, unsigned index, const Secret& groupKey, uint64_t blockBytes)
    : group_(group),
      blockBytes_(blockBytes),
      masked_(group, kFirstCollectiveLane + index, this),
      sealed_(group, kFirstSideLane + index),
      root_(keyOfMasker(groupKey, index)),
      keys_(root_, group.network().settings().cipher) {
  // Sized for the worst cases: an exponent byte for each two-byte codeword, and tags on one-byte codewords.
  const uint64_t exponentBytes = blockBytes / 2,
                 sideBytes = exponentBytes + blockBytes / kBlockCodewords * kBlockTagBytes;
  codewordPool_ = allocatePool(group, kSlots * blockBytes);
  sidePool_ = allocatePool(group, kSlots * sideBytes);
  masked_.reserve(2 * blockBytes, false);
  sealed_.reserve(2 * sideBytes, false);
  for (unsigned i = 0; i < kSlots; ++i) {
    uint8_t* const side = sidePool_.get() + i * sideBytes;
    slots_[i] = {codewordPool_.get() + i * blockBytes, side, side + exponentBytes};
  }
}

bool Masker::holds(ConstBytes bytes) const {
  return bytes.empty() || within(bytes, codewordPool()) || within(bytes, masked_.hostScratch());
}

void Masker::begin(const Program& program, const CallBuffers& buffers, uint32_t tag) {
  if (!program.call.masking.format) throw Error(Error::kInternal, "a sealed allreduce came to the masker");
  program_ = &program;
  format_ = *program.call.masking.format;
  buffers_ = buffers;
  // A reducer sees the tag, which hashes the caller's exponent, and could try all exponents.
  tag_ = format_.scheme == Scheme::kFixedPoint ? conceal(tag, root_) : tag;
  blocks_ = program.slices + 1;
  admitted_ = masking_.done = unmasking_.done = codewords_.done = 0;
  // A stage that the format does without is done from the start.
  finding_.done = exponents_.done = planOf(0).exponents ? 0 : blocks_;
  tags_.done = planOf(0).tags ? 0 : blocks_;
}

bool Masker::advance() {
  admitBlocks();
  run(finding_, admitted_);
  runSideLane();
  run(masking_, std::min(exponents_.done, admitted_));
  run(codewords_, masking_.done, masked_, planOf(codewords_.done).codewords, slotOf(codewords_.done).codewords);
  runSideLane();
  run(unmasking_, std::min(codewords_.done, tags_.done));
  return unmasking_.done == blocks_;
}

// Every rank admits the same blocks in the same order, so all give them the same keys and numbers without
// communicating.
void Masker::admitBlocks() {
  for (; admitted_ < std::min(blocks_, unmasking_.done + kSlots); ++admitted_) {
    const uint64_t bytes = format_.codewordBytes(planOf(admitted_).count);
    if (!epoch_ || epoch_->bytes + bytes > group_.hearSettings().rekeyBytes) {
      if (epoch_) count(Counter::kRekeys);
      epoch_ = std::make_shared<Epoch>(Epoch{keys_.next()});
    }
    epoch_->bytes += bytes;
    slotOf(admitted_).epoch = epoch_;
    slotOf(admitted_).operation = takeSerial(operations_, "masked blocks");
  }
}

// The order depends on no timing: the exponents of blocks 0 and 1, the tags of 0, the exponents of 2, and so on.
void Masker::runSideLane() {
  const auto &exponents = planOf(exponents_.done).exponents, &tags = planOf(tags_.done).tags;
  if (exponents && exponents_.done < blocks_ && exponents_.done <= tags_.done + 1) {
    run(exponents_, finding_.done, sealed_, *exponents, slotOf(exponents_.done).exponents);
  } else if (tags) {
    run(tags_, masking_.done, sealed_, *tags, slotOf(tags_.done).tags);
  }
}

void Masker::run(ReduceStage& stage, uint64_t ready, Executor& executor, const BlockPlan::Part& part, uint8_t* data) {
  if (stage.done >= ready) return;
  if (!std::exchange(stage.running, true)) executor.begin(part.plan, part.call, {data, data}, tag_);
  if (!executor.advance()) return;
  stage.running = false;
  ++stage.done;
}

void Masker::run(PassStage& stage, uint64_t ready) {
  if (stage.done >= ready) return;
  if (!stage.ticket) stage.ticket = start(stage.kind, stage.done);
  if (!stage.ticket) return;
  const Engine::Outcome outcome = engine().poll(*stage.ticket);
  if (outcome == Engine::Outcome::kPending) return;
  stage.ticket.reset();
  if (outcome != Engine::Outcome::kDone) reject(outcome, stage.done);
  if (stage.kind == Pass::Kind::kMask) count(Counter::kMaskedBytes, planOf(stage.done).count * sizeOf(format_.type));
  if (stage.kind == Pass::Kind::kUnmask) slotOf(stage.done).epoch.reset();
  ++stage.done;
}

std::optional<Engine::Ticket> Masker::start(Pass::Kind kind, uint64_t block) {
  const Slot& slot = slotOf(block);
  const BlockPlan& plan = planOf(block);
  std::unique_ptr<Engine::Key>& key = buffers_.onDevice ? slot.epoch->onDevice : slot.epoch->onHost;
  if (!key) key = engine().prepare(slot.epoch->keys);
  uint8_t* const plain = kind == Pass::Kind::kUnmask ? buffers_.output : const_cast<uint8_t*>(buffers_.input);
  return engine().start({.kind = kind,
                         .format = format_,
                         .contributor = static_cast<uint16_t>(group_.rank()),
                         .operation = slot.operation,
                         .count = plan.count,
                         .plain = plain + block * program_->sliceBytes,
                         .exponents = plan.exponents ? slot.exponents : nullptr,
                         .codewords = slot.codewords,
                         .tags = plan.tags ? slot.tags : nullptr},
                        key.get());
}

void Masker::reject(Engine::Outcome outcome, uint64_t block) const {
  const uint64_t first = block * program_->sliceBytes / sizeOf(format_.type);
  const std::string elements = concat("elements ", first, " to ", first + planOf(block).count - 1);
  if (outcome == Engine::Outcome::kForged) {
    count(Counter::kAuthFailures);
    throw Error(Error::kAuthentication, "the total of ", elements,
                " of a masked allreduce failed verification: a reducer or the network changed it");
  }
  if (format_.scheme == Scheme::kFixedPoint) {
    throw Error(Error::kUsage, "one of ", elements, " is not below 2^", format_.exponent,
                " in magnitude, which the fixed point was set for");
  }
  throw Error(Error::kUsage, "one of ", elements, " is not finite, or beyond the range of ", nameOf(format_.scheme));
}

void Masker::halt() noexcept {
  masked_.halt();
  sealed_.halt();
  for (PassStage* stage : {&finding_, &masking_, &unmasking_}) {
    if (const auto ticket = std::exchange(stage->ticket, std::nullopt)) engine().cancel(*ticket);
  }
}

}  // namespace hushring::hear
