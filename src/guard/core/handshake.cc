#include "guard/core/handshake.h"

#include "base/error.h"
#include "net/connection/wire.h"

namespace hushring::guard {
namespace {

constexpr std::string_view kMagic = "hushring";
constexpr size_t kPreambleBytes = Preamble::kFrozenBytes + 1;
// The caller has the purpose in the place of an answer. TCP can connect a socket to itself when nothing listens on the
// port, and the caller then reads that the listener is closed.
constexpr auto kGreeting = static_cast<Answer>(Binding::Purpose::kGuard);
static_assert(kGreeting == Answer::kClosed);
constexpr size_t kHelloBytes = 1 + 16 + 2 + 1 + 1 + kMaxJobNameBytes;

std::array<uint8_t, kHelloBytes> encode(const Hello& hello) {
  std::array<uint8_t, kHelloBytes> bytes{};
  Writer writer(bytes);
  writer.number<uint8_t>(hello.listener.ipv6 ? 6 : 4).bytes(hello.listener.ip).number(hello.listener.port);
  writer.number<uint8_t>(hello.anyAddress).number(static_cast<uint8_t>(hello.job.size())).bytes(asBytes(hello.job));
  return bytes;
}

Hello decode(ConstBytes bytes) {
  Reader reader(bytes);
  Hello hello;
  hello.listener.ipv6 = reader.number<uint8_t>() == 6;
  reader.bytes(hello.listener.ip);
  hello.listener.port = reader.number<uint16_t>();
  hello.anyAddress = reader.number<uint8_t>();
  hello.job = asText(reader.take(std::min<size_t>(reader.number<uint8_t>(), kMaxJobNameBytes)));
  return hello;
}

void requireAgreement(const Hello& caller, const Hello& listener) {
  if (!caller.job.empty() && !listener.job.empty() && caller.job != listener.job) {
    throw Error(Error::kUsage, "the caller belongs to job \"", printable(caller.job), "\" and the listener to job \"",
                printable(listener.job), "\". If they are one job, give both the same HUSHRING_JOB");
  }
  const Address &dialled = caller.listener, &reached = listener.listener;
  if (!(listener.anyAddress && caller.anyAddress) && (!dialled.sameHost(reached) || dialled.port != reached.port)) {
    throw Error(
        Error::kAuthentication, "the caller dialled ", dialled.text(), " but reached ", reached.text(),
        ": the network has redirected the connection. Only PyTorch's store may sit behind a translated address");
  }
}

}  // namespace

std::vector<uint8_t> encodeAnswer(Answer answer, ConstBytes body) {
  std::vector<uint8_t> bytes(kPreambleBytes + body.size());
  Writer(bytes).bytes(asBytes(kMagic)).number(kProtocolVersion).number(static_cast<uint8_t>(answer)).bytes(body);
  return bytes;
}

Handshake::Handshake(Role role, const JobKey& key, Hello own, uint64_t rekeyBytes)
    : role_(role), own_(std::move(own)), rekeyBytes_(rekeyBytes), key_(key) {
  if (role == Role::kInitiator) output_ = encodeAnswer(kGreeting, writeHello());
  expect(kHelloBytes + kNoiseOverhead, true);
}

void Handshake::expect(size_t bodyBytes, bool preamble) {
  preambleBytes_ = preamble ? kPreambleBytes : 0;
  input_.assign(preambleBytes_ + bodyBytes, 0);
  received_ = 0;
}

void Handshake::take(size_t bytes) {
  received_ += bytes;
  if ((preambleBytes_ && !checkPreamble()) || received_ < input_.size()) return;
  const Bytes body = Bytes(input_).subspan(preambleBytes_);
  keyed() ? readJoin(body) : readHello(body);
}

// Looks at each byte as it comes, since a peer in clear may send little and then wait. False until the preamble is
// whole.
bool Handshake::checkPreamble() {
  const bool listens = role_ == Role::kResponder;
  if (!kMagic.starts_with(asText(ConstBytes(input_).first(std::min(received_, kMagic.size()))))) {
    throw Error(Error::kUsage, "the peer is not guarded, or is no part of the job. ", kUnguardedFix);
  }
  if (received_ < kPreambleBytes) return false;
  Reader reader(ConstBytes(input_).subspan(kMagic.size()));
  if (const auto version = reader.number<uint16_t>(); version != kProtocolVersion) {
    if (listens) output_ = encodeAnswer(Answer::kOtherVersion);
    throw Error(Error::kUsage, versionsDiffer("the peer", version));
  }
  const auto answer = static_cast<Answer>(reader.number<uint8_t>());
  if (answer == (listens ? kGreeting : Answer::kContinue)) return true;
  if (!listens && (answer == Answer::kBusy || answer == Answer::kClosed)) {
    turnedAway_ = answer;
    return false;
  }
  if (listens) output_ = encodeAnswer(Answer::kBadHandshake);
  throw Error(Error::kAuthentication,
              listens ? "the peer's greeting is not the guard's"
                      : "the listener refused the handshake: it has another key, or bytes were changed on the way");
}

// Made on demand, so that a stranger who sends nothing costs no hashing.
NoiseHandshake& Handshake::noise() {
  return noise_ ? *noise_ : noise_.emplace(NoiseHandshake::nnPsk0(key_.secret(), encodeAnswer(kGreeting)));
}

std::vector<uint8_t> Handshake::writeHello() {
  std::vector<uint8_t> message(kHelloBytes + kNoiseOverhead);
  noise().write(encode(own_), message);
  return message;
}

void Handshake::readHello(ConstBytes message) {
  const bool listens = role_ == Role::kResponder;
  std::array<uint8_t, kHelloBytes> payload{};
  try {
    noise().read(message, payload);
  } catch (const Error& error) {
    if (error.kind() == Error::kSystem) throw;
    if (listens) output_ = encodeAnswer(Answer::kBadHandshake);
    throw Error(Error::kAuthentication,
                "the handshake failed: the peer has another key, or bytes were changed on the way");
  }
  const Hello peer = decode(payload);
  // The listener answers first, so that the caller can name a mismatch too.
  if (listens) output_ = encodeAnswer(Answer::kContinue, writeHello());
  requireAgreement(listens ? peer : own_, listens ? own_ : peer);

  const NoiseKeys keys = noise().split();
  noise_.reset();
  streams_.emplace(Streams{RecordWriter(listens ? keys.fromResponder : keys.fromInitiator, rekeyBytes_),
                           RecordReader(listens ? keys.fromInitiator : keys.fromResponder)});
  if (!listens) output_ = writeJoin();
  expect(kHeaderBytes, !listens);
}

std::vector<uint8_t> Handshake::writeJoin() {
  std::vector<uint8_t> record(kHeaderBytes);
  streams().out.sealBare(RecordKind::kJoin, record);
  return record;
}

// Only a live caller can seal this record, so a replay ends here.
void Handshake::readJoin(Bytes record) {
  const bool listens = role_ == Role::kResponder;
  if (listens) output_ = encodeAnswer(Answer::kBadHandshake);
  try {
    streams().in.openJoin(record);
  } catch (const Error&) {
    throw Error(Error::kAuthentication,
                "the first record failed authentication: it is a replay, or bytes were changed on the way");
  }
  if (listens) output_ = encodeAnswer(Answer::kContinue, writeJoin());
  done_ = true;
}

Streams& Handshake::streams() {
  if (!streams_) throw Error(Error::kInternal, "the handshake has no keys yet");
  return *streams_;
}

Streams Handshake::finish() && { return std::move(streams()); }

}  // namespace hushring::guard
