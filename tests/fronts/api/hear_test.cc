// HUSHRING_ALLREDUCE=hear, with the ranks and with real aggregators as reducers. test_masked_wire.py looks at the wire.
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <deque>
#include <fstream>
#include <set>
#include <span>

#include "fronts/api/cases.h"
#include "fronts/api/job.h"

// If set, it stands on the wire of this process's masked records, whose body is the second of two parts.
std::atomic<void (*)(std::span<uint8_t> body)> meddle;

extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  if (!meddle || message->msg_iovlen != 2 || message->msg_iov[0].iov_len > 32) {
    return syscall(SYS_sendmsg, socket, message, flags);
  }
  const auto* const first = static_cast<const uint8_t*>(message->msg_iov[1].iov_base);
  std::vector<uint8_t> body(first, first + message->msg_iov[1].iov_len);
  meddle.load()(body);
  iovec parts[] = {message->msg_iov[0], {body.data(), body.size()}};
  const msghdr changed{.msg_iov = parts, .msg_iovlen = 2};
  return syscall(SYS_sendmsg, socket, &changed, flags);
}

namespace hushring::test {
namespace {

// Blocks of 32 KiB, each under a key of its own, so that short vectors fill the pipeline.
constexpr const char* kSmallBlocks = "32K";

class MaskedJob : public Job {
 public:
  explicit MaskedJob(std::string hosts, int aggregators = 0) : Job(std::move(hosts)), aggregators_(aggregators) {
    std::string list;
    for (const Aggregator& each : aggregators_) list += each.address() + ',';
    set("HUSHRING_ALLREDUCE", "hear").set("HUSHRING_AGGREGATOR", list);
  }

  // One rank's profile says that a round trip holds three blocks' bytes, and the others must learn of it.
  MaskedJob& inBatchesOfThree() {
    std::ofstream(folder() / "far.json") << R"({"version": 1, "link": {"latency_us": 1600, "gb_per_s": 1}})";
    set("HUSHRING_PROFILE", folder() / "far.json", size() - 1);
    return *this;
  }

 private:
  std::deque<Aggregator> aggregators_;
};

std::vector<float> reduced(Comm& comm, std::vector<float> values, hushring_op op = HUSHRING_SUM) {
  comm.allreduce(values.data(), values.data(), values.size(), HUSHRING_FLOAT32, op);
  return values;
}

// Over some 60 binades, subnormals among them, and of one binade or so within a group of 32.
std::vector<float> spreadFloats(int rank, size_t count) {
  std::mt19937 random(rank);
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) {
    const int binade = i / 32 % 3 == 0 ? -165 : static_cast<int>(i / 32 % 60) - 60;
    values[i] = std::ldexp(static_cast<float>(static_cast<int32_t>(random())), binade - static_cast<int>(random() % 9));
  }
  return values;
}

uint64_t digestOf(const std::vector<float>& values) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
}

struct Shape {
  const char* hosts;
  int aggregators;
  const char* verify;
};

class Masked : public testing::TestWithParam<Shape> {};

INSTANTIATE_TEST_SUITE_P(On, Masked,
                         testing::Values(Shape{"ab", 0, "on"}, Shape{"abc", 1, "off"}, Shape{"abab", 2, "on"},
                                         Shape{"abcde", 0, "off"}, Shape{"aabbbc", 1, "on"}, Shape{"abcabca", 0, "on"},
                                         Shape{"aabbccdd", 0, "off"}, Shape{"abcdefghi", 3, "on"}),
                         [](const auto& each) { return std::string(each.param.hosts); });

// The integers are random in all their bits, so most sums and products wrap.
TEST_P(Masked, ResultsEqualThePlainOnes) {
  MaskedJob job(GetParam().hosts, GetParam().aggregators);
  job.set("HUSHRING_VERIFY", GetParam().verify).set("HUSHRING_REKEY_BYTES", kSmallBlocks).inThreads([](Comm& comm) {
    std::mt19937_64 random(comm.size());
    for (int type = HUSHRING_INT8; type <= HUSHRING_BFLOAT16; ++type) {
      for (const hushring_op op : {HUSHRING_SUM, HUSHRING_PROD, HUSHRING_MAX, HUSHRING_AVG, HUSHRING_XOR}) {
        if (op == HUSHRING_XOR && type >= HUSHRING_FLOAT16) continue;
        Case what = randomCase(random, comm, 1);
        what = {Kind::kAllreduce,
                random() % (60'000 >> random() % 16 | 1) + 1,
                {},
                static_cast<hushring_type>(type),
                op,
                0,
                what.seed,
                what.inPlace,
                what.blocking};
        comm.setAlgorithm(random() % 2 ? "auto" : kAlgorithms[random() % std::size(kAlgorithms)]);
        EXPECT_EQ(run(comm, what), "");
      }
    }
    EXPECT_EQ(run(comm, {.count = 50'001}), "");
    EXPECT_EQ(run(comm, {.count = 0}), "");
    EXPECT_EQ(run(comm, {.kind = Kind::kReduceScatter, .count = 1000}), "");
    if (comm.rank() == 0) {
      EXPECT_GT(counter("masked_bytes"), 200'000);
    }
  });
}

TEST(Masks, LongVectorsPassInWholeBlocksOnAnyThreads) {
  for (const int aggregators : {0, 2}) {
    MaskedJob("aab", aggregators).set("HUSHRING_THREADS", "3").set("HUSHRING_SOCKETS", "2").inThreads([](Comm& comm) {
      EXPECT_EQ(run(comm, {.count = 700'001, .inPlace = comm.rank() == 1}), "");
    });
  }
}

// With more blocks than slots, last batches that are short, and last blocks that are short or whole.
TEST(Masks, BatchesGiveThePlainResultsOnEveryAlgorithm) {
  for (const Shape& shape : {Shape{"abc", 0, "on"}, Shape{"abab", 0, "off"}, Shape{"aab", 2, "on"}}) {
    MaskedJob job(shape.hosts, shape.aggregators);
    job.inBatchesOfThree().set("HUSHRING_VERIFY", shape.verify).set("HUSHRING_REKEY_BYTES", "3M");
    job.inProcesses([&](Comm& comm) {
      constexpr size_t kBlock = 256 << 10;
      std::vector<float> input(11 * kBlock), sums(input.size());
      for (size_t i = 0; i < input.size(); ++i) {
        input[i] = static_cast<float>(i % 65521 * (comm.rank() + 1));
        sums[i] = static_cast<float>(i % 65521 * comm.size() * (comm.size() + 1)) / 2;
      }
      std::mt19937 random(comm.size());
      for (const char* algorithm : kAlgorithms) {
        const size_t count = (3 + random() % 8) * kBlock + random() % 2 * (random() % kBlock);
        comm.setAlgorithm(algorithm);
        const std::vector<float> result = reduced(comm, {input.data(), input.data() + count});
        EXPECT_EQ(std::memcmp(result.data(), sums.data(), count * sizeof(float)), 0) << algorithm << ", " << count;
      }
      EXPECT_EQ(counter("mask_fallbacks"), 0U);
    });
  }
}

TEST(Masks, ABatchSharesItsRounds) {
  MaskedJob("ab").inBatchesOfThree().set("HUSHRING_ALGO", "ring").inProcesses([](Comm& comm) {
    reduced(comm, std::vector<float>(6 * (256 << 10)));
    // Two batches, each with three allreduces of two rounds.
    EXPECT_EQ(counter("network_rounds"), 2U * 3 * 2);
  });
}

TEST(Masks, FloatSumsKeepTheirBoundAndTheirBitsInAnyOrder) {
  constexpr size_t kCount = 20'011;
  constexpr int kRanks = 5, kFractionBits = 32 - 1 - 3;
  std::vector<std::vector<float>> inputs(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) inputs[rank] = spreadFloats(rank, kCount);

  std::vector<uint64_t> digests;
  for (const int aggregators : {0, 2}) {
    MaskedJob job("abcda", aggregators);
    job.set("HUSHRING_REKEY_BYTES", aggregators ? "" : kSmallBlocks).inThreads([&](Comm& comm) {
      const std::vector<float> sums = reduced(comm, inputs[comm.rank()]);
      job.note(comm.rank()) = digestOf(sums);
      int late = 0;
      for (const char* algorithm : {"ring", "rd", "bruck", "sl-a", "ml-rs"}) {
        if (comm.rank() == late++) sleepFor(0.02);
        comm.setAlgorithm(algorithm);
        EXPECT_EQ(digestOf(reduced(comm, inputs[comm.rank()])), digestOf(sums)) << algorithm;
      }
      for (size_t i = 0; comm.rank() == 0 && i < kCount; ++i) {
        double exact = 0, largest = 0;  // doubles hold these sums exactly
        for (const std::vector<float>& input : inputs) {
          exact += input[i];
          largest = std::max<double>(largest, std::abs(input[i]));
        }
        const double bound = std::ldexp(kRanks, std::max(std::ilogb(largest), -127) + 1 - kFractionBits - 1);
        ASSERT_GE(sums[i], static_cast<float>(exact - bound)) << i;
        ASSERT_LE(sums[i], static_cast<float>(exact + bound)) << i;
      }
    });
    for (int rank = 0; rank < kRanks; ++rank) digests.push_back(job.note(rank));
  }
  EXPECT_EQ(digests, std::vector(digests.size(), digests[0]));
}

TEST(Masks, WhatIsNotFiniteStaysSo) {
  MaskedJob("abc", 1).inThreads([](Comm& comm) {
    constexpr float kInfinity = INFINITY, kHuge = 3e38F;
    const float cases[][3] = {
        {kInfinity, 1, 1}, {1, -kInfinity, 1}, {kInfinity, 1, -kInfinity}, {1, 1, NAN}, {kHuge, kHuge, 1}};
    std::vector<float> values(32 * (std::size(cases) + 1), 1);
    for (size_t i = 0; i < std::size(cases); ++i) values[32 * i] = cases[i][comm.rank()];

    const std::vector<float> own = reduced(comm, values);
    EXPECT_TRUE(own[0] == kInfinity && own[32] == -kInfinity && own[128] == kInfinity);
    EXPECT_TRUE(std::isnan(own[64]) && std::isnan(own[96]));
    EXPECT_EQ(std::ranges::count(own, 3), own.size() - std::size(cases));

    comm.setMasking(HUSHRING_MASK_SHARED_EXPONENTS);
    const std::vector<float> shared = reduced(comm, values);
    for (size_t i = 0; i < std::size(cases); ++i) EXPECT_FALSE(std::isfinite(shared[32 * i])) << i;
    EXPECT_EQ(shared.back(), 3);
  });
}

TEST(Masks, ByDefaultASmallValueSurvivesBesideALargeOne) {
  MaskedJob("ab").inThreads([](Comm& comm) {
    EXPECT_EQ(reduced(comm, {3e-4F, 4.2e9F, INFINITY, 0x1p-149F}), (std::vector{6e-4F, 8.4e9F, INFINITY, 0x1p-148F}));
  });
}

TEST(Masks, TheCountersShowWhatFallsBack) {
  MaskedJob("ab").inProcesses([](Comm& comm) {
    constexpr uint64_t kCount = 1 << 15, kBytes = 4 * kCount;
    using Counts = std::array<uint64_t, 3>;
    const auto growth = [&](hushring_type type, hushring_op op) {
      const auto read = [] {
        return Counts{counter("masked_bytes"), counter("sealed_bytes_host"), counter("mask_fallbacks")};
      };
      const Counts before = read();
      EXPECT_EQ(run(comm, {.count = kCount, .type = type, .op = op}), "");
      Counts after = read();
      std::ranges::transform(after, before, after.begin(), std::minus());
      return after;
    };
    const Counts fallback{0, kBytes, 1};
    EXPECT_EQ(growth(HUSHRING_INT32, HUSHRING_SUM), (Counts{kBytes, kCount / 64, 0}));
    EXPECT_EQ(growth(HUSHRING_FLOAT32, HUSHRING_SUM), (Counts{kBytes, kCount / 64 + kCount, 0}));
    comm.setMasking(HUSHRING_MASK_SHARED_EXPONENTS);
    EXPECT_EQ(growth(HUSHRING_FLOAT32, HUSHRING_SUM), (Counts{kBytes, kCount / 64 + kCount / 32, 0}));
    for (const hushring_op op : {HUSHRING_MIN, HUSHRING_MAX, HUSHRING_AND, HUSHRING_OR, HUSHRING_PROD}) {
      EXPECT_EQ(growth(HUSHRING_INT32, op), fallback) << op;
    }
    EXPECT_EQ(growth(HUSHRING_FLOAT32, HUSHRING_PROD), fallback);
    comm.setMasking(HUSHRING_MASK_HFP, 1);  // it cannot be verified
    EXPECT_EQ(growth(HUSHRING_FLOAT32, HUSHRING_SUM), fallback);
    comm.setMasking(HUSHRING_MASK_NOTHING);
    EXPECT_EQ(growth(HUSHRING_INT32, HUSHRING_SUM), (Counts{0, kBytes, 0}));
  });
}

TEST(Masks, HfpRunsOnlyByChoiceAndUnverified) {
  for (const int aggregators : {0, 1}) {
    MaskedJob job("abc", aggregators);
    job.set("HUSHRING_VERIFY", "off").inProcesses([&](Comm& comm) {
      std::vector<float> values(5000);
      for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>((1 + i % 7) * (comm.rank() + 1)) / 4;
      reduced(comm, values, HUSHRING_PROD);
      EXPECT_EQ(counter("masked_bytes"), 0);
      uint64_t digest = 0;
      for (const int gamma : {0, 2}) {
        for (const hushring_masking scheme : {HUSHRING_MASK_HFP, HUSHRING_MASK_HFP_V2}) {
          comm.setMasking(scheme, gamma);
          const std::vector<float> sums = reduced(comm, values), products = reduced(comm, values, HUSHRING_PROD);
          digest += digestOf(sums) + digestOf(products);
          for (size_t i = 0; i < values.size(); ++i) {
            const double unit = static_cast<double>(1 + i % 7) / 4;
            ASSERT_NEAR(sums[i], 6 * unit, 1e-4) << scheme << ' ' << gamma;
            ASSERT_NEAR(products[i], 6 * unit * unit * unit, 1e-4) << scheme << ' ' << gamma;
          }
        }
      }
      job.note(comm.rank()) = digest;
      EXPECT_EQ(counter("masked_bytes"), 8 * values.size() * sizeof(float));
    });
    EXPECT_TRUE(job.note(0) == job.note(1) && job.note(1) == job.note(2));
  }
}

TEST(Masks, FixedPointNeedsNoExponentsAndRefusesWhatIsBeyondItsScale) {
  MaskedJob("abc").inProcesses([](Comm& comm) {
    comm.setMasking(HUSHRING_MASK_FIXED_POINT, 4);
    // Steps of 2^(4 - 29): the second value is below half of one.
    EXPECT_EQ(reduced(comm, {-15.5F, 0x1p-27F, 0x1p-25F}), (std::vector{-46.5F, 0.0F, 0x3p-25F}));
    EXPECT_LE(counter("sealed_bytes_host"), 2 * 16);  // one tag
    // Without the barrier, the failure could reach a rank that is still in the call above.
    EXPECT_FAILURE((comm.barrier(), reduced(comm, {comm.rank() == 1 ? 16.0F : 1.0F})),
                   comm.rank() == 1 ? HUSHRING_ERROR_USAGE : HUSHRING_ERROR_PEER, "not below 2^4");
  });
}

TEST(Masks, APersistentAllreduceKeepsItsSchemeAndChangesKeys) {
  MaskedJob("ab").set("HUSHRING_REKEY_BYTES", kSmallBlocks).inProcesses([](Comm& comm) {
    std::vector<float> values(3 * 8192, 1);
    hushring_request* request = nullptr;
    comm.setMasking(HUSHRING_MASK_SHARED_EXPONENTS);  // so few bytes that their connection keeps its key
    check(hushring_allreduce_init(comm.get(), values.data(), values.data(), values.size(), HUSHRING_FLOAT32,
                                  HUSHRING_SUM, &request));
    comm.setMasking(HUSHRING_MASK_NOTHING);
    for (int i = 0; i < 4; ++i) {
      check(hushring_start(request, nullptr));
      check(hushring_wait(&request, nullptr));
    }
    check(hushring_request_free(&request));
    EXPECT_EQ(values, std::vector<float>(values.size(), 16));
    EXPECT_EQ(counter("masked_bytes"), 4 * values.size() * sizeof(float));
    EXPECT_EQ(counter("rekeys"), 4 * 3 - 1);
  });
}

TEST(Masks, ANodeSendsItsSumToTheAggregatorOnce) {
  MaskedJob("aabbccdd", 1).inProcesses([](Comm& comm) {
    constexpr uint64_t kBytes = 4 << 20;
    comm.setMasking(HUSHRING_MASK_SHARED_EXPONENTS);  // whose exponents add next to nothing
    const uint64_t before = counter("wire_bytes_sent");
    reduced(comm, std::vector<float>(kBytes / sizeof(float), 1));
    EXPECT_NEAR(counter("wire_bytes_sent") - before, 0.52 * kBytes, 0.03 * kBytes);
  });
}

TEST(Masks, BetweenRanksZerosDoNotShowAndAChangeIsCaught) {
  for (const char* algorithm : {"ring", "rd", "sl-a"}) {
    MaskedJob job("abc");
    job.set("HUSHRING_TRANSPORT", "tcp").set("HUSHRING_ALGO", algorithm).inProcesses([&](Comm& comm) {
      const std::vector<float> zeros(3000);
      static std::atomic<size_t> seen;
      meddle = [](std::span<uint8_t> body) {
        seen += body.size();
        EXPECT_GT(std::set(body.begin(), body.end()).size(), 250);
      };
      EXPECT_EQ(reduced(comm, zeros), zeros);
      EXPECT_GE(seen, zeros.size() * sizeof(float));
      job.arrive();
      job.await(comm.size());

      meddle = comm.rank() == 1 ? +[](std::span<uint8_t> body) { body.back() ^= 0x80; } : nullptr;
      std::vector<float> values = zeros;
      try {
        comm.allreduce(values.data(), values.data(), values.size(), HUSHRING_FLOAT32, HUSHRING_SUM);
        comm.barrier();  // a rank whose own copy was sound learns of it here
        ADD_FAILURE() << algorithm << " passed";
      } catch (const Failure& failure) {
        EXPECT_NE(std::string(failure.what()).find("failed verification"), std::string::npos) << failure.what();
      }
      EXPECT_EQ(values, zeros);
    });
  }
}

TEST(Masks, SettingsThatDifferAreNamed) {
  const char* const differences[][3] = {{"HUSHRING_ALLREDUCE", "gcm", "hear"},
                                        {"HUSHRING_VERIFY", "off", "on"},
                                        {"HUSHRING_REKEY_BYTES", "1M", "1048576"},
                                        {"HUSHRING_AGGREGATOR", "127.0.0.1:1", "has 0"}};
  for (const auto& difference : differences) {
    MaskedJob("ab").set(difference[0], difference[1], 1).inProcesses([&](Applicant& self) {
      EXPECT_FAILURE(Comm{self.config}, HUSHRING_ERROR_USAGE, "the ranks disagree", difference[0], difference[2]);
    });
  }
}

TEST(Masks, SchemesThatDifferAreNamed) {
  MaskedJob("ab").inThreads([](Comm& comm) {
    comm.setMasking(HUSHRING_MASK_FIXED_POINT, 3 + comm.rank());
    EXPECT_FAILURE(reduced(comm, {1}), HUSHRING_ERROR_PEER, "disagree on the masking");
  });
}

TEST(Masks, BadChoicesAreRefusedAndChangeNothing) {
  MaskedJob("ab").inThreads([](Comm& comm) {
    EXPECT_FAILURE(comm.setMasking(static_cast<hushring_masking>(6)), HUSHRING_ERROR_USAGE, "no masking 6");
    EXPECT_FAILURE(comm.setMasking(HUSHRING_MASK_HFP, 3), HUSHRING_ERROR_USAGE, "gamma");
    EXPECT_FAILURE(comm.setMasking(HUSHRING_MASK_OWN_EXPONENTS, 1), HUSHRING_ERROR_USAGE, "no parameter");
    EXPECT_FAILURE(comm.setMasking(HUSHRING_MASK_FIXED_POINT, 1025), HUSHRING_ERROR_USAGE, "exponent");
    EXPECT_FAILURE(comm.setMasking(HUSHRING_MASK_FIXED_POINT, -1075), HUSHRING_ERROR_USAGE, "exponent");
    EXPECT_EQ(reduced(comm, {1}), std::vector{2.0F});
  });
  Job("a").inThreads([](Comm& comm) {
    EXPECT_FAILURE(comm.setMasking(HUSHRING_MASK_HFP), HUSHRING_ERROR_USAGE, "HUSHRING_ALLREDUCE=hear");
  });
}

TEST(Masks, AnAggregatorNeverGetsTheJobKey) {
  MaskedJob job("ab");
  job.set("HUSHRING_AGGREGATOR", "127.0.0.1:1").set("HUSHRING_AGGREGATOR_KEY_FILE", job.key("job"));
  job.inThreads([](Applicant& self) {
    try {
      const Comm comm(self.config);
      ADD_FAILURE() << "it joined";
    } catch (const Failure& failure) {
      EXPECT_NE(std::string(failure.what()).find("holds the job's key"), std::string::npos) << failure.what();
    }
  });
}

}  // namespace
}  // namespace hushring::test
