// Each counter is put just under its limit, where no test could wait for it. This file is compiled without access
// control, and includes the two sources whose state no header shows.
#include <future>

#include "base/serial.h"
#include "coll/aggregator/server.h"
#include "coll/communicator.h"
#include "coll/group/shared_pipe.h"
#include "engine/hear/host.h"
#include "harness/native/link.h"
#include "kernels/device_engine.cc"  // NOLINT(bugprone-suspicious-include)
#include "net/channel/stream_receiver.h"
#include "net/channel/stream_sender.h"
#include "net/connection/message_stream.h"
#ifdef BUILT_WITH_UCX
#include "net/transport/ucx/ucx_socket.cc"  // NOLINT(bugprone-suspicious-include)
#endif

namespace hushring::testing {
namespace {

constexpr uint64_t k32Bits = uint64_t{1} << 32;

std::vector<Buffer> messagesOf(size_t count, size_t bytes) {
  std::vector<Buffer> messages(count);
  for (size_t i = 0; i < count; ++i) messages[i] = randomBytes(bytes, i);
  return messages;
}

class Connection : public ::testing::Test {
 protected:
  Connection() { link.connect(); }

  static Link::Options options() { return {.sending = {.poolBytes = 8 << 20, .sockets = 1}}; }

  template <class Change>
  void atBothEnds(Change change) {
    change(*link.sender);
    change(*link.receiver);
  }
  void carries(size_t count, size_t bytes) {
    const std::vector<Buffer> messages = messagesOf(count, bytes);
    EXPECT_TRUE(link.transfer(messages) == messages);
  }
  std::string refusal() {
    return errorOf([&] { link.transfer(messagesOf(1, 1)); });
  }

  Link link{options()};
  const Growth rekeys{Counter::kRekeys};
};

// Headers and frames have 16 bytes, control records 240 and routes 1,008.
TEST(Headers, ChangeKeyAtTheLimitOrAreRefused) {
  for (const size_t text : {16, 240, 1008}) {
    const KeyRatchet ratchet(Secret(), "test", Cipher::kAes128Gcm);
    const uint64_t records = kMaxRekeyBytes / text;
    HeaderStream out(ratchet, kMaxRekeyBytes), in(ratchet, kMaxRekeyBytes);
    Buffer record(text + kTagBytes);
    const auto pass = [&](HeaderStream& from, HeaderStream& to) {
      from.seal({.bytes = 5}, record);
      EXPECT_EQ(to.open(record).bytes, 5U);
    };
    out.counter_ = in.counter_ = records - 2;
    const std::string first = hex(out.key_.key());
    pass(out, in);
    EXPECT_EQ(hex(out.key_.key()), first);
    pass(out, in);
    EXPECT_NE(hex(out.key_.key()), first);
    EXPECT_EQ(out.counter_, 0U);
    pass(out, in);

    HeaderStream endless(ratchet, UINT64_MAX), strict(ratchet, kMaxRekeyBytes);
    endless.counter_ = strict.counter_ = divideRoundingUp<uint64_t>(kMaxRekeyBytes, text) - 1;
    pass(endless, strict);
    EXPECT_THAT(errorOf([&] { pass(endless, strict); }), HasSubstr("used a header key for too long"));
  }
}

TEST_F(Connection, ChangesKeyBeforeAnEpochsLastByteIsPassed) {
  atBothEnds([](Channel& end) { end.keys_.epochs_[0].bytes = kMaxRekeyBytes - 100; });
  carries(1, 100);
  EXPECT_EQ(rekeys(), 0U);
  carries(1, 1);
  EXPECT_EQ(rekeys(), 2U);
}

TEST_F(Connection, ChangesKeyBeforeAnEpochsLastSegmentIsPassed) {
  atBothEnds([](Channel& end) { end.keys_.epochs_[0].segments = k32Bits - 2; });
  carries(2, 1);
  EXPECT_EQ(rekeys(), 0U);
  carries(1, 1);
  EXPECT_EQ(rekeys(), 2U);
}

TEST_F(Connection, RefusesAPeerThatSealsTooManyBytes) {
  link.receiver->keys_.epochs_[0].bytes = kMaxRekeyBytes - 100;
  carries(1, 100);
  EXPECT_THAT(refusal(), HasSubstr("used a payload key for too long"));
}

TEST_F(Connection, RefusesAPeerThatSealsTooManySegments) {
  link.receiver->keys_.epochs_[0].segments = k32Bits - 1;
  carries(1, 1);
  EXPECT_THAT(refusal(), HasSubstr("used a payload key for too long"));
}

TEST_F(Connection, HasTheWholeMessageNumberInItsNonces) {
  atBothEnds([](Channel& end) { end.message_ = k32Bits - 2; });
  carries(4, 100);
  link.receiver->message_ -= k32Bits;
  EXPECT_THAT(refusal(), HasSubstr("failed authentication"));
}

TEST_F(Connection, FailsAtItsLastMessageNumber) {
  atBothEnds([](Channel& end) { end.message_ = kSerialLimit - 2; });
  carries(2, 100'000);
  const Growth sealed(Counter::kSealedBytesHost);
  for (int attempt = 0; attempt < 2; ++attempt) EXPECT_THAT(refusal(), HasSubstr("numbers for messages have run out"));
  EXPECT_EQ(sealed(), 0U);
}

TEST_F(Connection, CarriesTheEndOfTheLongestMessageAndRefusesALongerOne) {
  Buffer tail = randomBytes(3 * kSegmentBytes, 1), arrived(tail.size());
  const uint64_t skipped = kMaxMessageBytes - tail.size();
  const auto post = [&](Channel& end, Buffer& buffer, uint64_t bytes) {
    end.offset_ = skipped;
    return end.post(kHost, reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(buffer.data()) - skipped), bytes, kTag);
  };
  Channel::Request* const send = post(*link.sender, tail, kMaxMessageBytes);
  Channel::Request* const receive = post(*link.receiver, arrived, kMaxMessageBytes);
  bool sent = false;
  waitUntil([&] {
    sent = sent || link.sender->test(*send);
    return sent && link.receiver->test(*receive);
  });
  EXPECT_TRUE(arrived == tail);
  EXPECT_LT(kMaxMessageBytes / kSegmentBytes, kLastSegmentBit);
  EXPECT_THAT(errorOf([&] { post(*link.sender, tail, kMaxMessageBytes + 1); }), HasSubstr("over the limit"));
}

// They only tell loss from idleness, and a wrap looks like progress.
TEST_F(Connection, CarriesOnWhenItsTotalsOfBytesAndRecordsWrap) {
  DataLink &out = dynamic_cast<StreamSender&>(*link.sender).links_[0],
           &in = dynamic_cast<StreamReceiver&>(*link.receiver).links_[0];
  out.bytesMoved_ = in.bytesMoved_ = UINT64_MAX - 150'000;
  link.receiver->records_ = UINT64_MAX - 1;
  carries(4, 100'000);
  EXPECT_LT(in.bytesMoved(), 400'000U);
  EXPECT_EQ(out.bytesMoved(), in.bytesMoved());
}

TEST_F(Connection, OutlivesTheLastNumberForASocket) {
  {
    const auto lock = link.sending.reactor().lock();
    link.sending.reactor().lastId_ = kSerialLimit;
  }
  EXPECT_THAT(errorOf([&] { link.sending.listen(0, {}); }), HasSubstr("numbers for sockets have run out"));
  carries(1, 1);
}

// The one counter that a real job brings round: it has 32 bits, and steps with every record.
TEST(Ucx, HeadsAndCreditsWrapHarmlessly) {
#ifdef BUILT_WITH_UCX
  for (const uint32_t left : {1, 4, 7, 11}) {
    const auto link =
        Link::connected({.sending = {.transport = TransportChoice::kUcx, .poolBytes = 8 << 20, .sockets = 1}});
    const auto stateOf = [](Channel& end) -> ucx::State& {
      return *dynamic_cast<ucx::UcxSocket&>(*dynamic_cast<MessageStream&>(*end.streams_[0]).fabricSocket_).state_;
    };
    ucx::State &sending = stateOf(*link->sender), &receiving = stateOf(*link->receiver);
    sending.heads = sending.credited = receiving.heads = receiving.credited = -left;
    for (const size_t bytes : {10, 10'000}) {
      const std::vector<Buffer> messages = messagesOf(30, bytes);
      EXPECT_TRUE(link->transfer(messages) == messages);
    }
    EXPECT_EQ(receiving.heads, 60 - left);
    EXPECT_LE(sending.heads - sending.credited, ucx::kWindow);
  }
#else
  GTEST_SKIP() << "the build found no headers of UCX";
#endif
}

// Two ranks of this process, which reduce with masks.
class Ranks {
 public:
  explicit Ranks(std::vector<std::string> aggregators = {})
      : network_(loopbackNetwork({.poolBytes = 8 << 20, .hear = true, .aggregators = std::move(aggregators)}, key_)) {
    const auto identity = [&](uint32_t rank) { return Identity{.rank = rank, .ranks = 2, .key = key_}; };
    LocalMember seats[] = {{network_, 0, identity(0), "a", {}}, {network_, 0, identity(1), "b", {}}};
    const MemberTable table = {seats[0].row.encode(), seats[1].row.encode()};
    const auto join = [&](uint32_t rank) {
      ranks_[rank] = std::make_unique<Communicator>(identity(rank), std::move(seats[rank]), table,
                                                    network_.hostWorkspace(), nullptr, Communicator::Options());
    };
    auto other = std::async(std::launch::async, join, 1);
    join(0);
    other.get();
  }

  template <class Change>
  void change(Change change) {
    for (const auto& rank : ranks_) {
      const std::lock_guard lock(rank->driving_);
      change(rank->dispatcher_);
    }
  }

  // "no error" if both ranks get the right sum, and else an error that one of them gets.
  std::string allreduce(size_t count = 1000) {
    std::array<Operation, 2> operations;
    std::vector<uint32_t> values[] = {std::vector<uint32_t>(count, ++turn_), std::vector<uint32_t>(count, 100)};
    for (const int rank : {0, 1}) {
      Call call{{.collective = Collective::kAllreduce, .count = count}, DataType::kUint32};
      call.masking = ranks_[rank]->masking(call, {});
      auto* const data = reinterpret_cast<uint8_t*>(values[rank].data());
      operations[rank].buffers = {data, data};
      operations[rank].program = ranks_[rank]->planner().prepare(call, operations[rank].buffers);
      const std::string refusal = errorOf([&] { ranks_[rank]->start(operations[rank]); });
      if (refusal != "no error") operations[rank].error.emplace(Error::kRemote, refusal);
    }
    for (const int rank : {0, 1}) ranks_[rank]->wait(operations[rank]);
    for (const int rank : {0, 1}) {
      if (const auto& error = operations[rank].error) return error->what();
      if (values[rank] != std::vector<uint32_t>(count, turn_ + 100)) return "a wrong sum";
    }
    return "no error";
  }

  void completes(int allreduces, size_t count = 1000) {
    for (int i = 0; i < allreduces; ++i) EXPECT_EQ(allreduce(count), "no error") << i;
  }

 private:
  const JobKey key_ = JobKey::generate();
  Network network_;
  std::array<std::unique_ptr<Communicator>, 2> ranks_;
  uint32_t turn_ = 0;
};

// A tag has the low 32 bits of the call's hash plus its number, and only says whether two ranks are at the same call.
TEST(Collectives, GoOnWhenTheirTagsWrap) {
  Ranks ranks;
  ranks.completes(1);
  uint32_t tag = 0;
  const auto readTag = [&](Dispatcher& rank) { tag = rank.runners_[0].masker->tag_; };
  ranks.change(readTag);
  ranks.change([&](Dispatcher& rank) { rank.begun_ = 2 * k32Bits - tag - 2; });
  ranks.completes(4);
  ranks.change(readTag);
  EXPECT_EQ(tag, 1U);
}

TEST(Collectives, FailAtTheirLastNumber) {
  Ranks ranks;
  ranks.change([](Dispatcher& rank) { rank.begun_ = kSerialLimit - 2; });
  ranks.completes(2);
  EXPECT_THAT(ranks.allreduce(), HasSubstr("numbers for collectives have run out"));
}

TEST(Masks, FailAtTheirLastOperationNumber) {
  Ranks ranks;
  for (const uint64_t limit : {k32Bits, kSerialLimit}) {
    ranks.change([&](Dispatcher& rank) { rank.runners_[0].masker->operations_ = limit - 2; });
    ranks.completes(limit == k32Bits ? 4 : 2);
  }
  const Growth masked(Counter::kMaskedBytes);
  EXPECT_THAT(ranks.allreduce(), HasSubstr("numbers for masked blocks have run out"));
  EXPECT_EQ(masked(), 0U);
}

TEST(Masks, ChangeKeysBeforeAnEpochsLastByteIsPassed) {
  Ranks ranks;
  ranks.completes(1);
  ranks.change([](Dispatcher& rank) { rank.runners_[0].masker->epoch_->bytes = kMaxRekeyBytes - 8000; });
  const Growth rekeys(Counter::kRekeys);
  ranks.completes(1, 1000);
  EXPECT_EQ(rekeys(), 0U);
  ranks.completes(1, 1);
  EXPECT_EQ(rekeys(), 2U);
}

// With the widest codewords, the last block's index is still clear of the counter's field for the stream.
TEST(Masks, ReachTheLastElementAndNoFurther) {
  struct Spy final : Ctr {
    void generate(const CounterBlock& first, Bytes keystream) const override {
      last = concat(hex(first), '+', keystream.size() / first.size());
      std::ranges::fill(keystream, 0);
    }
    mutable std::string last;
  };
  hear::HostKeys keys(hear::Keys{});
  const Spy& spy = static_cast<Spy&>(*(keys.masks = std::make_unique<Spy>()));
  Buffer plain(8 * hear::kBlockCodewords), codewords(2 * plain.size()), tags(2 * hear::kBlockTagBytes);
  hear::Pass pass{.format = hear::choose(DataType::kUint64, ReduceOp::kSum, 4096, {}).format.value_or(hear::Format()),
                  .contributor = 4095,
                  .operation = kSerialLimit - 1,
                  .first = (uint64_t{1} << 42) - hear::kBlockCodewords,
                  .count = hear::kBlockCodewords,
                  .plain = plain.data(),
                  .codewords = codewords.data(),
                  .tags = tags.data()};
  pass.check();
  EXPECT_EQ(hear::runOnHost(pass, &keys), Engine::Outcome::kDone);
  EXPECT_EQ(spy.last, "3fffffffffffffff0fff03fffffffe00+512");
  ++pass.count;
  EXPECT_THAT(errorOf([&] { pass.check(); }), HasSubstr("cannot work on 1025 elements"));
}

TEST(SharedMemory, PositionsWrapHarmlessly) {
  constexpr uint64_t kStart = -uint64_t{300'000};
  Network network = loopbackNetwork({.poolBytes = 8 << 20}, JobKey::generate());
  const std::shared_ptr<uint8_t> ring = allocateOnHost(SharedPipe::kRingBytes);
  SharedPipe out(true, 1, ring, network.hostWorkspace(), nullptr), in(false, 0, ring, network.hostWorkspace(), nullptr);
  uint64_t& emptied = *reinterpret_cast<uint64_t*>(ring.get());
  out.started_ = out.knownEmptied_ = in.started_ = emptied = kStart;

  // The sender goes first, so that it has to stop at a full ring with the reader still before the wrap.
  Buffer message = randomBytes(2 * SharedPipe::kMessageCapacity, 1), arrived(message.size());
  ASSERT_TRUE(out.post({message.data(), message.size()}) && in.post({arrived.data(), arrived.size()}));
  for (int i = 0; i < 20; ++i) EXPECT_FALSE(out.poll());
  waitUntil([&] {
    out.poll();
    return in.poll().has_value();
  });
  EXPECT_TRUE(arrived == message);
  EXPECT_LT(emptied, message.size());
}

bool threadSleeps(std::string_view name) {
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/task"), [&](const auto& task) {
    std::string status;
    std::getline(std::ifstream(task.path() / "stat"), status);
    return status.find(concat('(', name, ") S")) != std::string::npos;
  });
}

TEST(Aggregator, FailsATeamAtItsLastFrameNumber) {
  aggregator::Server server({.ip = {127, 0, 0, 1}}, aggregator::admissionKey(""), {},
                            {.memoryBytes = 64 << 20, .connections = 10, .candidates = 10});
  Ranks ranks({server.address().text()});
  waitUntil([] { return threadSleeps("hushring-team"); });
  {
    const auto lock = server.reactor_.lock();
    aggregator::Team& team = server.teams_.front();
    team.opened_ = team.complete_ = team.freed_ = kSerialLimit - 2;
    for (auto& member : team.members_) member.combined = member.answered = team.opened_;
  }
  ranks.completes(2);
  EXPECT_THAT(ranks.allreduce(), HasSubstr("numbers for frames have run out"));
}

class Gpu : public ::testing::Test {
 protected:
  // On the host and on the GPU, as if so many jobs had run.
  void skipTo(uint64_t job) {
    engine.state_->mailbox.cursors_ = {job, job, job};
    engine.state_->mailbox.doorbell_[0].posted = job;
    const Claims claims{job, job};
    checkCuda(cudaMemcpy(engine.state_->claims.get(), &claims, sizeof claims, cudaMemcpyHostToDevice), "copying");
    checkCuda(cudaDeviceSynchronize(), "copying");
  }

  void drain() {
    end[0].ended = 1;
    engine.launchWorker(nullptr, end[0]);
    checkCuda(cudaDeviceSynchronize(), "working");
  }

  // One job, under a key whose end is another. The ciphers take turns.
  void seals(uint64_t message, uint32_t segment) {
    TrafficKey traffic = ratchet.next();
    traffic.cipher = kCiphers[keysUsed++ % kCiphers.size()];
    const Chunk chunk{
        .plain = plain.get(), .bytes = 100, .message = message, .firstSegment = segment, .endsMessage = true};
    const auto key = engine.prepare(traffic);
    const Engine::Ticket ticket = engine.start(Engine::Operation::kSeal, *key, chunk, 1).value_or(-1);
    EXPECT_EQ(engine.poll(ticket), Engine::Outcome::kPending);
    drain();
    EXPECT_EQ(engine.poll(ticket), Engine::Outcome::kDone);
    Buffer opened(chunk.bytes);
    EXPECT_TRUE(traffic.aead()->open(traffic.nonce(message, segment | kLastSegmentBit), {},
                                     engine.staging().subspan(kSlotTextOffset, chunk.bytes), opened.data(),
                                     &engine.staging()[kSlotTagOffset]));
  }

  DeviceEngine engine{0, 4 * kStagingSlotBytes, 1};
  KeyRatchet ratchet{Secret(), "test", Cipher::kAes256Gcm};
  size_t keysUsed = 0;
  const PinnedMemory<EndWord> end = allocatePinned<EndWord>(1);
  const PinnedMemory<uint8_t> plain = allocatePinned<uint8_t>(100);
};

TEST_F(Gpu, CountsJobsPast32BitsAndFailsAtTheLastNumber) {
  for (const uint64_t limit : {k32Bits / 2, k32Bits, kSerialLimit}) {
    skipTo(limit - 3);
    for (int i = 0; i < (limit == kSerialLimit ? 2 : 3); ++i) seals(limit - 1, kMaxMessageBytes / kSegmentBytes - 1);
    drain();
    EXPECT_TRUE(engine.activity().idle());
  }
  EXPECT_THAT(errorOf([&] { seals(0, 0); }), HasSubstr("numbers for the GPU's jobs have run out"));
}

}  // namespace
}  // namespace hushring::testing
