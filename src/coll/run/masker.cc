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

// The side pool is sized for the worst cases: an exponent byte for each two-byte codeword, and tags on one-byte
// codewords.
Masker::Masker(Group& group, unsigned index, const Secret& groupKey, uint64_t blockBytes, uint32_t batchBlocks)
    : group_(group),
      blockBytes_(blockBytes),
      sideBytes_(blockBytes / 2 + blockBytes / kBlockCodewords * kBlockTagBytes),
      batchBlocks_(batchBlocks),
      slots_(std::max(kLeastSlots, 2 * batchBlocks)),
      masked_(group, kFirstCollectiveLane + index, this),
      sealed_(group, kFirstSideLane + index),
      root_(keyOfMasker(groupKey, index)),
      keys_(root_, group.network().settings().cipher) {
  codewordPool_ = allocatePool(group, slots_.size() * blockBytes);
  sidePool_ = allocatePool(group, slots_.size() * sideBytes_);
  masked_.reserve(2 * blockBytes * batchBlocks);
  sealed_.reserve(2 * sideBytes_ * batchBlocks);
  for (size_t i = 0; i < slots_.size(); ++i) {
    uint8_t* const side = sidePool_.get() + i * sideBytes_;
    slots_[i] = {codewordPool_.get() + i * blockBytes, side, side + blockBytes / 2};
  }
}

bool Masker::holds(ConstBytes bytes) const {
  return bytes.empty() || within(bytes, codewordPool()) ||
         std::ranges::any_of(masked_.scratch(), [&](ConstBytes scratch) { return within(bytes, scratch); });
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
  for (ReduceStage* stage : {&exponents_, &codewords_, &tags_}) stage->begun = stage->batches = 0;
  // A stage that the format does without is done from the start.
  finding_.done = exponents_.done = planOf(0).exponents ? 0 : blocks_;
  tags_.done = planOf(0).tags ? 0 : blocks_;
}

bool Masker::advance() {
  admitBlocks();
  run(finding_, admitted_);
  runSideLane();
  run(masking_, std::min(exponents_.done, admitted_));
  runCodewordLane();
  runSideLane();
  run(unmasking_, std::min(codewords_.done, tags_.done));
  return unmasking_.done == blocks_;
}

// Every rank admits the same blocks in the same order, so all give them the same keys and numbers without
// communicating.
void Masker::admitBlocks() {
  for (; admitted_ < std::min(blocks_, unmasking_.done + slots_.size()); ++admitted_) {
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

void Masker::runCodewordLane() {
  while (codewords_.begun < blocks_ && !masked_.full()) {
    const uint64_t next = codewords_.begun;
    beginBatch(codewords_, masked_, planOf(next).codewords, slotOf(next).codewords, blockBytes_);
  }
  masked_.advance();
}

// The order depends on no timing: the exponents of batches 0 and 1, the tags of 0, the exponents of 2, and so on. The
// slots hold two batches, so no batch waits for a slot that only a later one in this order would free.
void Masker::runSideLane() {
  while (!sealed_.full()) {
    const auto &exponents = planOf(exponents_.begun).exponents, &tags = planOf(tags_.begun).tags;
    if (exponents && exponents_.begun < blocks_ && (!tags || exponents_.batches <= tags_.batches + 1)) {
      beginBatch(exponents_, sealed_, *exponents, slotOf(exponents_.begun).exponents, sideBytes_);
    } else if (tags && tags_.begun < blocks_) {
      beginBatch(tags_, sealed_, *tags, slotOf(tags_.begun).tags, sideBytes_);
    } else {
      break;
    }
  }
  sealed_.advance();
}

// A batch's blocks have one plan, so a short last block goes alone. Their slots are adjacent, since a longer batch
// begins at a multiple of batchBlocks_, which divides the number of slots.
void Masker::beginBatch(ReduceStage& stage, BatchLane& lane, const BlockPlan::Part& part, uint8_t* data,
                        uint64_t stride) {
  const uint64_t alike = planOf(stage.begun).count == planOf(blocks_ - 1).count ? blocks_ : blocks_ - 1;
  const auto blocks = static_cast<uint32_t>(std::min<uint64_t>(batchBlocks_, alike - stage.begun));
  lane.begin(stage, stage.begun, blocks, part, data, stride, tag_);
  stage.begun += blocks;
  ++stage.batches;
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
