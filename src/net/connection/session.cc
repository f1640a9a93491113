#include "net/connection/session.h"

#include "base/counters.h"
#include "base/log.h"
#include "base/stats.h"
#include "net/connection/message_stream.h"

namespace hushring {
namespace {

constexpr size_t kMaxRouteText = kRouteBytes - kHeaderBytes;

constexpr std::string_view kRoutesLabel = "hushring routes", kTrialLabel = "hushring trial";

std::string offerName(Transports set) { return concat(transportName(set), set > kTcp && set & kTcp ? " or tcp" : ""); }

std::vector<uint8_t> textOf(const Error& cause) {
  const ConstBytes text = asBytes(std::string_view(cause.what()).substr(0, kMaxRouteText));
  return {text.begin(), text.end()};
}

}  // namespace

Hello Endpoint::hello(const Binding& binding, unsigned sockets) const {
  Hello ours = Hello::ofThisProcess(settings, sockets);
  if (binding.pinnedPeer) ours.job.clear();  // each party runs in an allocation of its own
  if (rails && !binding.light) {
    ours.transports = rails->transport.accepted;
    ours.rails = std::min(rails->count(), sockets);
  }
  return ours;
}

SessionKeys::SessionKeys(const Endpoint& endpoint, Role role, NoiseKeys keys, Hello own, Hello peer)
    : endpoint_(endpoint), role_(role), keys_(std::move(keys)), own_(std::move(own)), peer_(std::move(peer)) {}

void SessionKeys::requireAgreement() const {
  if (const std::optional<std::string> conflict = own_.jobConflict(peer_)) throw Error(Error::kUsage, *conflict);
  if (peer_.cipher != own_.cipher) {
    throw Error(Error::kUsage, "HUSHRING_CIPHER is ", cipherName(own_.cipher), " here and ", cipherName(peer_.cipher),
                " on ", peer_.name, "; every rank needs the same");
  }
  if (!(own_.transports & peer_.transports)) {
    throw Error(Error::kUsage, "the transport is ", offerName(own_.transports), " here and ",
                offerName(peer_.transports), " on ", peer_.name, "; see HUSHRING_TRANSPORT");
  }
  static std::atomic<bool> warned = false;
  if (own_.transports > kTcp && !overFabric() && !warned.exchange(true)) {
    logWarning("using TCP with ", peer_.name, ", and any other peer that does not offer verbs; its log says why");
  }
}

std::vector<uint8_t> SessionKeys::seal(std::string_view label, RecordKind kind, const Routes& texts) const {
  HeaderStream stream = headers(role_ == Role::kInitiator ? keys_.fromInitiator : keys_.fromResponder, label);
  std::vector<uint8_t> sealed(texts.size() * kRouteBytes);
  for (size_t i = 0; i < texts.size(); ++i) {
    if (texts[i].size() > kMaxRouteText) {
      throw Error(Error::kSystem, "an address of ", texts[i].size(), " bytes is over the limit of ", kMaxRouteText);
    }
    const Bytes record = Bytes(sealed).subspan(i * kRouteBytes, kRouteBytes);
    Writer(record.subspan(kHeaderFieldBytes)).bytes(texts[i]);
    stream.seal({.kind = kind, .bytes = texts[i].size()}, record);
  }
  return sealed;
}

std::vector<uint8_t> SessionKeys::sealRoutes(const Routes& routes) const {
  return seal(kRoutesLabel, RecordKind::kJoin, routes);
}

std::vector<uint8_t> SessionKeys::sealRefusal(const Error& cause) const {
  return seal(kRoutesLabel, RecordKind::kAbort, Routes(routeCount(), textOf(cause)));
}

Routes SessionKeys::openRoutes(Bytes sealed) const { return open(kRoutesLabel, sealed); }

std::vector<uint8_t> SessionKeys::sealTrialRecord(const std::vector<uint8_t>& text) const {
  return seal(kTrialLabel, RecordKind::kJoin, Routes(1, text));
}

std::vector<uint8_t> SessionKeys::sealTrialRefusal(const Error& cause) const {
  return seal(kTrialLabel, RecordKind::kAbort, Routes(1, textOf(cause)));
}

std::vector<uint8_t> SessionKeys::openTrialRecord(Bytes sealed) const { return open(kTrialLabel, sealed).at(0); }

Routes SessionKeys::open(std::string_view label, Bytes sealed) const {
  HeaderStream stream = headers(role_ == Role::kInitiator ? keys_.fromResponder : keys_.fromInitiator, label);
  Routes routes;
  for (size_t at = 0; at < sealed.size(); at += kRouteBytes) {
    const Header header = stream.open(sealed.subspan(at, kRouteBytes));
    const Bytes text = sealed.subspan(at + kHeaderFieldBytes, std::min(header.bytes, kMaxRouteText));
    if (header.kind == RecordKind::kAbort) throw Error(Error::kRemote, "the peer reports: ", printable(asText(text)));
    if (header.kind != RecordKind::kJoin || header.bytes > kMaxRouteText) {
      throw Error(Error::kRemote, "the peer sent something else in place of a route");
    }
    routes.emplace_back(text.begin(), text.end());
  }
  return routes;
}

HeaderStream SessionKeys::headers(const Secret& root, std::string_view label) const {
  return {KeyRatchet(root, label, endpoint_.settings.cipher), endpoint_.settings.rekeyBytes};
}

HeaderStream SessionKeys::dataHeaders(unsigned socket) const {
  return headers(keys_.fromInitiator, concat("hushring headers ", socket));
}

Session SessionKeys::establish(std::unique_ptr<Socket> control, std::vector<DataSocket> sockets) const {
  const Settings& settings = endpoint_.settings;
  const bool initiator = role_ == Role::kInitiator;
  std::string description =
      concat("connection ", initiator ? "to " : "from ", peer_.name, " (", control->peer().host(), ')');
  const auto transport = !sockets.empty() ? kTcp : static_cast<Transports>(own_.transports & peer_.transports);
  PeerTraffic& traffic = connectedTo(peer_.name, control->peer().host(), transportName(transport));
  Control::DataSockets data;
  for (DataSocket& each : sockets) {
    const auto socket = std::dynamic_pointer_cast<Socket>(each.stream);
    if (!socket) continue;
    data.all.push_back(socket);
    if (!initiator) each.stream = data.spools.emplace_back(std::make_shared<Spool>(socket));
  }
  auto made =
      std::make_unique<Control>(endpoint_.reactor, std::move(control), std::move(data),
                                headers(initiator ? keys_.fromInitiator : keys_.fromResponder, "hushring control"),
                                headers(initiator ? keys_.fromResponder : keys_.fromInitiator, "hushring control"),
                                Control::Timeouts{settings.timeout, peer_.timeout}, std::move(description));
  if (endpoint_.quiet) made->keepQuiet();
  made->waitForFrozenPeer(endpoint_.underNccl);
  count(Counter::kConnections);
  return {Control::start(std::move(made), endpoint_.owner), std::move(sockets),
          KeyRatchet(keys_.fromInitiator, "hushring payload", settings.cipher), settings.rekeyBytes, &traffic};
}

Session SessionKeys::establish(std::unique_ptr<Socket> control,
                               std::vector<std::unique_ptr<FabricSocket>> fabricSockets) const {
  Session session = establish(std::move(control), std::vector<DataSocket>());
  try {
    for (unsigned i = 0; i < fabricSockets.size(); ++i) {
      session.sockets.push_back(
          {std::make_unique<MessageStream>(std::move(fabricSockets[i]), *session.control), dataHeaders(i + 1)});
    }
  } catch (const Error& error) {
    throw session.control->fail(error);
  }
  return session;
}

Session SessionKeys::establish(std::unique_ptr<Socket> control, std::unique_ptr<QueuePairs> queuePairs) const {
  auto verbs = std::make_unique<VerbsSocket>(
      VerbsSocket{std::move(queuePairs), dataHeaders(1), headers(keys_.fromResponder, "hushring credits")});
  if (role_ == Role::kResponder) std::swap(verbs->out, verbs->in);
  Session session = establish(std::move(control), std::vector<DataSocket>());
  session.verbs = std::move(verbs);
  return session;
}

}  // namespace hushring
