// Every HUSHRING_ variable, parsed strictly. docs/reference/settings.md describes them for users.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hushring {

enum class EngineChoice { kAuto, kDevice, kHost };
enum class TransportChoice { kAuto, kTcp, kVerbs, kUcx, kPlugin };
enum class StagingChoice { kAuto, kGpu, kHost };
enum class Cipher : uint8_t { kAes128Gcm = 1, kAes256Gcm = 2, kChaCha20Poly1305 = 3 };  // the numbers are on the wire
inline constexpr std::array kCiphers = {Cipher::kAes128Gcm, Cipher::kAes256Gcm, Cipher::kChaCha20Poly1305};

// The allreduce algorithms. docs/reference/algorithms.md describes them.
enum class Algorithm : uint8_t { kAuto, kRd, kRs, kRing, kSlRd, kSlRs, kSlA, kMlRd, kMlRs, kMlRing, kBruck };
inline constexpr std::array<std::string_view, 11> kAlgorithmNames = {
    "auto", "rd", "rs", "ring", "sl-rd", "sl-rs", "sl-a", "ml-rd", "ml-rs", "ml-ring", "bruck"};

std::optional<Algorithm> algorithmNamed(std::string_view name);
inline std::string_view nameOf(Algorithm algorithm) { return kAlgorithmNames.at(static_cast<size_t>(algorithm)); }
std::string_view cipherName(Cipher cipher);

struct PortRange {
  uint16_t first = 0, last = 0;  // zeros: any
};

inline constexpr uint64_t kMinRekeyBytes = 32 << 10;  // one segment
inline constexpr uint64_t kMaxRekeyBytes = uint64_t{1} << 36;
inline constexpr unsigned kMaxSockets = 8;
inline constexpr unsigned kMaxThreads = 64;
inline constexpr unsigned kMaxLeaders = 8;  // NCCL uses no CollNet on larger nodes
inline constexpr unsigned kMaxAggregators = 16;
inline constexpr size_t kMaxJobNameBytes = 128;

struct Settings {
  std::string keyFile;
  bool keyInEnvironment = false;  // HUSHRING_KEY is read where it is used, so that no copy of it stays behind
  EngineChoice engine = EngineChoice::kAuto;
  Cipher cipher = Cipher::kAes128Gcm;
  TransportChoice transport = TransportChoice::kAuto;
  std::string transportLibrary;
  std::string profile;
  PortRange ports;
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
  uint64_t rekeyBytes = kMaxRekeyBytes;
  uint64_t poolBytes = 256 << 20;
  unsigned threads = 0;  // 0: auto
  unsigned sockets = 0;  // 0: auto
  unsigned leaders = 0;  // 0: auto
  std::string statsFile;
  Algorithm algorithm = Algorithm::kAuto;
  std::string hostId;
  std::string rendezvous;
  bool hear = false, verify = true;
  std::vector<std::string> aggregators;  // HOST:PORT
  std::string aggregatorKeyFile, innerCollNet;
  bool guard = true;
  bool trustNvlink = false;
  std::string job;  // HUSHRING_JOB, else Slurm's id in a job step, else empty
  StagingChoice staging = StagingChoice::kAuto;
  std::optional<TransportChoice> apiTransport;
  std::string apiTransportLibrary;
  const char* transportVariable = "HUSHRING_TRANSPORT";  // which one `transport` is from, for messages

  // The same, with the C API's transport as `transport`.
  Settings forApi() const;

  // Throws for a bad value and warns of an unknown HUSHRING_ name. An empty value counts as unset.
  static Settings parse(const std::map<std::string, std::string_view>& environment);
  static std::vector<std::string_view> variableNames();
};

// The process's settings, read once. While they are bad, every call throws.
const Settings& settings();

// The trimmed value of any variable, or empty.
std::string_view environmentValue(const char* name);

}  // namespace hushring
