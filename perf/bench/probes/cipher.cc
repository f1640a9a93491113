// Sealing and opening on one core: the host engine with its record headers, beside one bare call of ipsec-mb.
#include <numeric>
#include <random>

#include "base/error.h"
#include "crypto/record.h"
#include "engine/host_engine.h"
#include "probes/pair.h"

#ifdef HUSHRING_HAVE_IPSEC_MB
#include <intel-ipsec-mb.h>
#endif

namespace hushring::perf {
namespace {

using Operation = Engine::Operation;

constexpr size_t kMostBytes = kMaxChunkSegments * kSegmentBytes;
constexpr size_t kBatch = 64;  // messages between two readings of the clock

struct alignas(4096) Buffers {
  std::array<uint8_t, kMostBytes> plain, opened;
  std::array<uint8_t, kMaxChunkSegments * kStagingSlotBytes> sealed;
};

// Each seals the same plaintext again and again under a key of zeros, so that open() always finds a valid message.
class Sealer {
 public:
  virtual ~Sealer() = default;
  virtual void seal(size_t indexInBatch) = 0;
  [[nodiscard]] virtual bool open(size_t indexInBatch) = 0;
};

class Framed final : public Sealer {
 public:
  Framed(Buffers& buffers, size_t bytes) : buffers_(buffers), engine_(buffers.sealed, threadPool_, Exposure::kPrivate) {
    chunk_ = {.bytes = static_cast<uint32_t>(bytes), .endsMessage = true};
    std::iota(chunk_.stagingSlots.begin(), chunk_.stagingSlots.end(), 0);
  }

  void seal(size_t i) override {
    sent_.seal({RecordKind::kData, false, static_cast<uint16_t>(chunk_.segments()), 0, chunk_.bytes}, headers_[i]);
    run(Operation::kSeal, buffers_.plain);
  }
  bool open(size_t i) override {
    return received_.open(headers_[i]).bytes == chunk_.bytes && run(Operation::kOpen, buffers_.opened);
  }

 private:
  static KeyRatchet keys() { return {Secret(), "bench", Cipher::kAes128Gcm}; }

  bool run(Operation operation, Bytes plain) {
    chunk_.plain = plain.data();
    const std::optional<Engine::Ticket> ticket = engine_.start(operation, *key_, chunk_, 0);
    return ticket && engine_.poll(*ticket) == Engine::Outcome::kDone;
  }

  Buffers& buffers_;
  ThreadPool threadPool_{0};
  HostEngine engine_;
  std::unique_ptr<Engine::Key> key_ = engine_.prepare(TrafficKey{});
  HeaderStream sent_{keys(), kMaxRekeyBytes}, received_{keys(), kMaxRekeyBytes};
  std::array<std::array<uint8_t, kHeaderBytes>, kBatch> headers_{};
  Chunk chunk_;
};

#ifdef HUSHRING_HAVE_IPSEC_MB

class Bare final : public Sealer {
 public:
  Bare(Buffers& buffers, size_t bytes) : buffers_(buffers), bytes_(bytes) {
    init_mb_mgr_auto(manager_.get(), nullptr);
    manager_->gcm128_pre(Secret().data(), &key_);
  }

  void seal(size_t) override { run(manager_->gcm128_enc, buffers_.plain, buffers_.sealed, tag_); }
  bool open(size_t) override {
    std::array<uint8_t, kTagBytes> expected{};
    run(manager_->gcm128_dec, buffers_.sealed, buffers_.opened, expected);
    return expected == tag_;
  }

 private:
  void run(aes_gcm_enc_dec_t transform, ConstBytes in, Bytes out, Bytes tag) {
    gcm_context_data context;
    transform(&key_, &context, out.data(), in.data(), bytes_, Nonce().data(), nullptr, 0, tag.data(), tag.size());
  }

  alignas(64) gcm_key_data key_{};
  Buffers& buffers_;
  size_t bytes_;
  std::unique_ptr<IMB_MGR, void (*)(IMB_MGR*)> manager_{alloc_mb_mgr(0), free_mb_mgr};
  std::array<uint8_t, kTagBytes> tag_{};
};

#endif

std::unique_ptr<Sealer> makeSealer(const std::string& name, Buffers& buffers, size_t bytes) {
  if (name == "hushring") return std::make_unique<Framed>(buffers, bytes);
  if (name != "ipsec-mb") throw Error(Error::kUsage, "the contenders are hushring and ipsec-mb, and not ", name);
#ifdef HUSHRING_HAVE_IPSEC_MB
  if (fastestCipherLibrary() == CipherLibrary::kIpsecMb) return std::make_unique<Bare>(buffers, bytes);
#endif
  throw Unavailable{"ipsec-mb is not available in this build or on this CPU"};
}

// Messages a second. Both halves always run, since headers must be opened in the order of their sealing.
double measure(Operation operation, Sealer& sealer, double seconds) {
  double spent = 0;
  size_t messages = 0;
  for (; spent < seconds / 2; messages += kBatch) {
    const double start = cpuSeconds();
    for (size_t i = 0; i < kBatch; ++i) sealer.seal(i);
    const double middle = cpuSeconds();
    for (size_t i = 0; i < kBatch; ++i) {
      if (!sealer.open(i)) throw Error(Error::kInternal, "a sealed message did not open");
    }
    spent += operation == Operation::kSeal ? middle - start : cpuSeconds() - middle;
  }
  return messages / spent;
}

Findings compare(Operation operation, const Options& options) {
  pin(0, 1);
  Findings findings{.facts = {{"host_cipher_library", std::string(cipherLibraryName(fastestCipherLibrary()))}}};
  const auto buffers = std::make_unique<Buffers>();
  std::ranges::generate(buffers->plain, [random = std::minstd_rand()]() mutable { return random(); });
  for (const size_t bytes : options.sizes) {
    if (bytes > kMostBytes) throw Error(Error::kUsage, "a record holds at most ", kMostBytes, " bytes");
    for (unsigned round = 0; round < options.rounds; ++round) {
      for (size_t turn = 0; turn < options.contenders.size(); ++turn) {
        const std::string& name = options.contenders[(round + turn) % options.contenders.size()];
        buffers->opened.fill(0);
        const double rate = measure(operation, *makeSealer(name, *buffers, bytes), options.seconds);
        if (std::memcmp(buffers->plain.data(), buffers->opened.data(), bytes) != 0) {
          throw Error(Error::kInternal, name, " opened other bytes than it sealed");
        }
        findings.samples[bytes][name].push_back(1e-9 * rate * bytes);
      }
    }
  }
  return findings;
}

}  // namespace

Findings seal(const Options& options) { return compare(Operation::kSeal, options); }
Findings open(const Options& options) { return compare(Operation::kOpen, options); }

}  // namespace hushring::perf
