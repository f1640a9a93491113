// DeviceEngine::selfTest: the kernel against the host's ciphers, arithmetic and masks, on this very GPU and driver.
#include <numeric>
#include <vector>

#include "engine/hear/host.h"
#include "kernels/device_engine.h"

namespace hushring {
namespace {

// Two whole segments, so that one job has several, and a third that ends inside a block.
constexpr uint32_t kTestBytes = 2 * kSegmentBytes + 4321;
constexpr size_t kSumBytes = 5000;
constexpr size_t kMaskedElements = hear::kBlockCodewords + 77;

class SelfTest {
 public:
  SelfTest(DeviceEngine& engine, Cipher cipher) : engine_(engine) {
    traffic_.cipher = cipher;
    std::iota(traffic_.material.begin(), traffic_.material.end(), 0x41);
    std::iota(traffic_.iv.begin(), traffic_.iv.end(), 0xc7);
    key_ = engine.prepare(traffic_);
    for (size_t i = 0; i < plain_.size(); ++i) plain_[i] = i * i >> 3;
  }

  void run() {
    upload(plain_);
    require(work(Engine::Operation::kSeal) == Engine::Outcome::kDone && sealedAsOnHost(), "sealed wrongly");

    std::vector<uint8_t> expected(kTestBytes);
    upload(expected);
    require(work(Engine::Operation::kOpen) == Engine::Outcome::kDone && download() == plain_, "opened wrongly");

    upload(expected);
    stagingSlot(2)[kSlotTagOffset + kTagBytes - 1] ^= 0x80;
    std::copy_n(plain_.begin(), 2 * kSegmentBytes, expected.begin());
    require(work(Engine::Operation::kOpen) == Engine::Outcome::kForged && download() == expected, "took a forgery");

    key_.reset();
    sweep();
  }

  // In place, with an operand in pinned memory that is aligned differently. Any bits will do for floats, and these
  // include subnormals and NaNs.
  void runArithmetic() {
    uint8_t* const pinned = engine_.staging().data();
    std::copy(plain_.rbegin(), plain_.rend(), pinned);
    std::vector<uint8_t> expected = plain_;
    upload(plain_);
    for (const DataType type : {DataType::kFloat16, DataType::kFloat32}) {
      const auto sumInto = [&](uint8_t* to) {
        return Arithmetic{Arithmetic::Kind::kCombine, type, ReduceOp::kSum, 1, to, to, pinned, kSumBytes};
      };
      computeOnHost(sumInto(&expected[sizeOf(type)]));
      if (finish(engine_.compute(sumInto(buffer_.get() + sizeOf(type)))) != Engine::Outcome::kDone ||
          download() != expected) {
        throw Error(Error::kCuda, "the kernel added ", nameOf(type), " wrongly in its self-test on GPU ",
                    engine_.device());
      }
    }
  }

  // A verified float32 sum, which takes every step that HEAR has. All its buffers lie in the one on the device.
  void runHear() {
    using Kind = hear::Pass::Kind;
    hear::Keys raw{traffic_, traffic_};
    raw.hash.material[0] ^= 1;
    const hear::HostKeys hostKeys(raw);
    key_ = engine_.prepare(raw);
    std::vector<uint8_t> expected = plain_;
    const auto agrees = [&](Kind kind, unsigned contributors, Engine::Outcome wanted) {
      const auto passIn = [&](uint8_t* memory) {
        return hear::Pass{
            .kind = kind,
            .format =
                hear::choose(DataType::kFloat32, ReduceOp::kAvg, contributors, {}).format.value_or(hear::Format{}),
            .operation = chunk_.message,
            .count = kMaskedElements,
            .plain = memory,
            .exponents = memory + kSegmentBytes / 2,
            .codewords = memory + kSegmentBytes,
            .tags = memory + 2 * kSegmentBytes};
      };
      return finish(engine_.start(passIn(buffer_.get()), key_.get())) == wanted &&
             hear::runOnHost(passIn(expected.data()), &hostKeys) == wanted && download() == expected;
    };
    upload(plain_);
    // One contribution out of three must fail verification, and one out of one must pass.
    if (!agrees(Kind::kFindExponents, 3, Engine::Outcome::kDone) || !agrees(Kind::kMask, 3, Engine::Outcome::kDone) ||
        !agrees(Kind::kUnmask, 3, Engine::Outcome::kForged) || !agrees(Kind::kMask, 1, Engine::Outcome::kDone) ||
        !agrees(Kind::kUnmask, 1, Engine::Outcome::kDone)) {
      throw Error(Error::kCuda, "the kernel masked or unmasked wrongly in its self-test on GPU ", engine_.device());
    }
    key_.reset();
    sweep();
  }

 private:
  uint8_t* stagingSlot(uint32_t segment) const {
    return &engine_.staging()[chunk_.stagingSlots[segment] * kStagingSlotBytes];
  }

  void require(bool holds, const char* fault) const {
    if (holds) return;
    throw Error(Error::kCuda, "the ", cipherName(traffic_.cipher), " kernel ", fault, " in its self-test on GPU ",
                engine_.device());
  }

  void copy(void* to, const void* from, cudaMemcpyKind kind) const {
    checkCuda(cudaMemcpyAsync(to, from, kTestBytes, kind, stream_.get()), "copying for the self-test");
    checkCuda(cudaStreamSynchronize(stream_.get()), "copying for the self-test");
  }
  void upload(const std::vector<uint8_t>& bytes) const { copy(buffer_.get(), bytes.data(), cudaMemcpyHostToDevice); }
  std::vector<uint8_t> download() const {
    std::vector<uint8_t> bytes(kTestBytes);
    copy(bytes.data(), buffer_.get(), cudaMemcpyDeviceToHost);
    return bytes;
  }

  void sweep() const {
    end_[0].ended = 1;
    engine_.launchWorker(stream_.get(), end_[0]);
    checkCuda(cudaStreamSynchronize(stream_.get()), "running the self-test");
  }

  Engine::Outcome work(Engine::Operation operation) const { return finish(engine_.start(operation, *key_, chunk_, 1)); }

  Engine::Outcome finish(std::optional<Engine::Ticket> ticket) const {
    if (!ticket) throw Error(Error::kInternal, "the self-test needs an idle engine");
    try {
      sweep();
      const Engine::Outcome outcome = engine_.poll(*ticket);
      require(outcome != Engine::Outcome::kPending, "left a job undone");
      return outcome;
    } catch (...) {
      engine_.cancel(*ticket);
      throw;
    }
  }

  bool sealedAsOnHost() const {
    const auto aead = traffic_.aead();
    for (uint32_t i = 0; i < chunk_.segments(); ++i) {
      const ConstBytes segment = ConstBytes(plain_).subspan(i * kSegmentBytes, chunk_.segmentBytes(i));
      std::vector<uint8_t> sealed(kTagBytes + segment.size());
      aead->seal(traffic_.nonce(chunk_.message, chunk_.position(i)), {}, segment, &sealed[kTagBytes], sealed.data());
      if (!std::equal(sealed.begin(), sealed.end(), stagingSlot(i) + kSlotTagOffset)) return false;
    }
    return true;
  }

  DeviceEngine& engine_;
  TrafficKey traffic_;
  std::unique_ptr<Engine::Key> key_;
  std::vector<uint8_t> plain_ = std::vector<uint8_t>(kTestBytes);
  const CudaStream stream_ = makeUrgentStream();
  const PinnedMemory<EndWord> end_ = allocatePinned<EndWord>(1);
  const DeviceMemory<uint8_t> buffer_ = allocateOnDevice<uint8_t>(kTestBytes);
  const Chunk chunk_{.plain = buffer_.get(),
                     .bytes = kTestBytes,
                     .message = 0x0123456789abcdef,
                     .firstSegment = 0x01fffe,
                     .endsMessage = true,
                     .stagingSlots = {2, 0, 1}};
};

}  // namespace

void DeviceEngine::selfTest() {
  const RelaxedCaptureGuard relaxed;
  const CudaDeviceGuard onDevice(device());
  for (const Cipher cipher : kCiphers) SelfTest(*this, cipher).run();
  SelfTest(*this, Cipher::kAes128Gcm).runArithmetic();
  SelfTest(*this, Cipher::kAes128Gcm).runHear();
}

}  // namespace hushring
