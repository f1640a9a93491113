#include "net/session.h"

#include "base/counters.h"

namespace hushring {

SessionKeys::SessionKeys(const Endpoint& endpoint, Role role, NoiseKeys keys, Hello peer)
    : endpoint_(endpoint), role_(role), keys_(std::move(keys)), peer_(std::move(peer)) {}

void SessionKeys::requireAgreement() const {
  if (peer_.cipher == endpoint_.settings.cipher) return;
  throw Error(Error::kUsage, "HUSHRING_CIPHER is ", cipherName(endpoint_.settings.cipher), " here and ",
              cipherName(peer_.cipher), " on ", peer_.name, "; every rank needs the same");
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
  count(Counter::kConnections);
  Session session{
      std::make_unique<Control>(endpoint_.reactor, std::move(control),
                                headers(initiator ? keys_.fromInitiator : keys_.fromResponder, "hushring control"),
                                headers(initiator ? keys_.fromResponder : keys_.fromInitiator, "hushring control"),
                                Control::Timeouts{settings.timeout, peer_.timeout}, std::move(description)),
      std::move(sockets), KeyRatchet(keys_.fromInitiator, "hushring payload", settings.cipher), settings.rekeyBytes};
  if (endpoint_.quiet) session.control->keepQuiet();
  return session;
}

}  // namespace hushring
