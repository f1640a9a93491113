// HEAR's passes on one core of the host engine, beside one bare call of ipsec-mb's AES-CTR on as many bytes.
#include <functional>
#include <random>

#include "base/error.h"
#include "crypto/ctr.h"
#include "engine/host_engine.h"
#include "probes/pair.h"

#ifdef HUSHRING_HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>
#endif

namespace hushring::perf {
namespace {

using Floats = hear::Options::Floats;
using Kind = hear::Pass::Kind;
using Work = std::function<void()>;

// All contenders read one buffer and write another, in the same memory.
class Arena {
 public:
  explicit Arena(size_t bytes) : bytes_(bytes), memory_(divideRoundingUp(bytes, sizeof(Page)) * 5) {}

  Work contender(const std::string& name) {
    if (name == "ipsec-mb") return counterMode();
    for (const DataType type : {DataType::kInt32, DataType::kFloat32, DataType::kBfloat16}) {
      for (const bool verify : {false, true}) {
        for (const bool shared : {false, true}) {
          const std::string rest = concat("mask-", nameOf(type), shared ? "-shared" : "", verify ? "-verified" : "");
          const hear::Options options{verify, shared ? Floats::kSharedExponents : Floats::kOwnExponents};
          if (name == rest) return masking(type, options);
          if (name == "un" + rest) return unmasking(type, options);
        }
      }
    }
    throw Error(Error::kUsage,
                "the contenders are ipsec-mb and [un]mask-{int32,float32,bfloat16}[-shared][-verified], and not ",
                name);
  }

 private:
  struct alignas(4096) Page {
    uint8_t bytes[4096];
  };

  uint8_t* buffer(size_t index) { return memory_[memory_.size() / 5 * index].bytes; }

  // Fills the elements with small whole numbers, which every scheme returns exactly.
  hear::Pass passOf(DataType type, const hear::Options& options, unsigned contributors) {
    std::minstd_rand random;
    for (size_t at = 0; at + 4 <= bytes_; at += 4) {
      const float value = random() % 100;
      std::memcpy(buffer(0) + at, &value, sizeof value);
    }
    return {.format = hear::choose(type, ReduceOp::kSum, contributors, options).format.value_or(hear::Format{}),
            .count = bytes_ / sizeOf(type),
            .plain = buffer(0),
            .exponents = buffer(3),
            .codewords = buffer(1),  // which may be twice as wide
            .tags = buffer(4)};
  }

  void run(hear::Pass pass, Kind kind) {
    pass.kind = kind;
    if (kind == Kind::kFindExponents && pass.format.scheme != hear::Scheme::kFloatSum) return;
    const std::optional<Engine::Ticket> ticket = engine_.start(pass, keys_.get());
    if (!ticket || engine_.poll(*ticket) != Engine::Outcome::kDone) throw Error(Error::kInternal, "a pass failed");
  }

  // The first of two contributors, who needs two keystreams. Finding the exponents is part of it.
  Work masking(DataType type, const hear::Options& options) {
    return [this, pass = passOf(type, options, 2)] {
      run(pass, Kind::kFindExponents);
      run(pass, Kind::kMask);
    };
  }

  // What a lone contributor sends is a total.
  Work unmasking(DataType type, const hear::Options& options) {
    const hear::Pass pass = passOf(type, options, 1);
    const std::vector<uint8_t> input(pass.plain, pass.plain + bytes_);
    run(pass, Kind::kFindExponents);
    run(pass, Kind::kMask);
    std::fill_n(pass.plain, pass.count * sizeOf(type), 0xff);
    run(pass, Kind::kUnmask);
    if (!std::equal(input.begin(), input.end(), pass.plain))
      throw Error(Error::kInternal, "unmasking gave other values");
    return [this, pass] { run(pass, Kind::kUnmask); };
  }

  Work counterMode() {
#ifdef HUSHRING_HAVE_IPSEC_MB
    if (fastestCipherLibrary() == CipherLibrary::kIpsecMb) {
      const std::shared_ptr<IMB_MGR> manager(alloc_mb_mgr(0), free_mb_mgr);
      init_mb_mgr_auto(manager.get(), nullptr);
      return [this, manager] {
        alignas(16) static constexpr uint8_t kZeros[15 * 16] = {};  // as good as any round keys, and any counter
        IMB_JOB* job = IMB_GET_NEXT_JOB(manager.get());
        *job = {};
        job->cipher_mode = IMB_CIPHER_CNTR;
        job->cipher_direction = IMB_DIR_ENCRYPT;
        job->chain_order = IMB_ORDER_CIPHER_HASH;
        job->hash_alg = IMB_AUTH_NULL;
        job->enc_keys = job->iv = kZeros;
        job->key_len_in_bytes = job->iv_len_in_bytes = 16;
        job->src = buffer(0);
        job->dst = buffer(1);
        job->msg_len_to_cipher_in_bytes = bytes_;
        job = IMB_SUBMIT_JOB(manager.get());
        if (!job || job->status != IMB_STATUS_COMPLETED) throw Error(Error::kInternal, "ipsec-mb refused its job");
      };
    }
#endif
    throw Unavailable{"ipsec-mb is not available in this build or on this CPU"};
  }

  size_t bytes_;
  std::vector<Page> memory_;
  ThreadPool threadPool_{0};
  HostEngine engine_{{}, threadPool_};
  std::unique_ptr<Engine::Key> keys_ = engine_.prepare(hear::KeySequence({}, Cipher::kAes128Gcm).next());
};

}  // namespace

Findings mask(const Options& options) {
  pin(0, 1);
  Findings findings{
      .facts = {{"host_keystream_library", std::string(cipherLibraryName(ctrLibraryFor(fastestCipherLibrary())))}}};
  for (const size_t bytes : options.sizes) {
    Arena arena(bytes);
    for (unsigned round = 0; round < options.rounds; ++round) {
      for (size_t turn = 0; turn < options.contenders.size(); ++turn) {
        const std::string& name = options.contenders[(round + turn) % options.contenders.size()];
        const Work work = arena.contender(name);
        work();
        const double start = cpuSeconds();
        const size_t repeats = divideRoundingUp<size_t>(1 << 20, bytes);  // between two readings of the clock
        size_t done = 0;
        while (done == 0 || cpuSeconds() - start < options.seconds) {
          for (size_t i = 0; i < repeats; ++i, done += bytes) work();
        }
        findings.samples[bytes][name].push_back(1e-9 * done / (cpuSeconds() - start));
      }
    }
  }
  return findings;
}

}  // namespace hushring::perf
