#include "coll/group/sealed_pipe.h"

namespace hushring {

SealedPipe::SealedPipe(const Wiring& wiring, uint32_t peer, Cargo cargo, Address address, const ListenerId& listener,
                       Binding binding, Connector::Listening listening)
    : wiring_(wiring), peer_(peer), host_{false, cargo == Cargo::kPayload}, device_{true, host_.payload} {
  if (address.linkLocal()) address.scope = wiring.network.rails(wiring.interface).nic(0).index;
  const unsigned sockets = binding.light || !wiring.endpoint.rails ? 1 : wiring.network.socketsFor(wiring.interface);
  // Keys were compared in the member table, so the handle carries our own fingerprint.
  connector_.emplace(wiring.endpoint, Handle{address, listener, wiring.endpoint.key.fingerprint()}, std::move(binding),
                     sockets, listening);
}

SealedPipe::SealedPipe(const Wiring& wiring, uint32_t peer, Cargo cargo, Listener& listener)
    : wiring_(wiring),
      peer_(peer),
      host_{false, cargo == Cargo::kPayload},
      device_{true, host_.payload},
      listener_(&listener) {}

Error SealedPipe::naming(const Error& error) const { return {error.kind(), "rank ", peer_, ": ", error.what()}; }

bool SealedPipe::connect() {
  if (channel_) return true;
  try {
    if (!listener_) {
      dial();
    } else if (std::optional<Session> session = listener_->poll()) {
      auto receiver = wiring_.network.receiver(wiring_.interface, std::move(*session), wiring_.workspace);
      receiver->blockOnWrongTag();
      channel_ = std::move(receiver);
    }
  } catch (const Error& error) {
    throw naming(error);
  }
  if (channel_ && standsBy_) channel_->standBy();
  return channel_ != nullptr;
}

bool SealedPipe::arriving() {
  const auto lock = wiring_.endpoint.reactor.lock();
  return listener_ && !listener_->idle();
}

// A peer that refuses has probably failed, and the news of why is a better error than the refusal.
void SealedPipe::dial() {
  try {
    if (std::optional<Session> session = connector_ ? connector_->poll() : std::nullopt) {
      connector_.reset();
      channel_ = wiring_.network.sender(wiring_.interface, std::move(*session), wiring_.workspace);
    }
  } catch (const Error& error) {
    connector_.reset();
    refusal_ = error;
  }
  const bool graceOver = grace_.expired();
  if (refusal_ && (refusal_->kind() != Error::kRemote || graceOver)) throw Error(*refusal_);
}

bool SealedPipe::post(const Message& message) {
  wanted_ = true;
  if (requests_.full() || !connect()) return false;
  try {
    if (message.masked) masked_.masked = message.masked;
    const Region& region = message.masked ? masked_ : message.onDevice ? device_ : host_;
    Channel::Request* request = channel_->post(region, message.data, message.bytes, message.tag);
    if (request) requests_.push() = request;
    return request != nullptr;
  } catch (const Error& error) {
    throw naming(error);
  }
}

std::optional<uint64_t> SealedPipe::poll() {
  if (requests_.empty()) return std::nullopt;
  try {
    const std::optional<uint64_t> bytes = channel_->test(*requests_[0]);
    if (bytes) requests_.pop();
    return bytes;
  } catch (const Error& error) {
    throw naming(error);
  }
}

void SealedPipe::abort(const Error& cause) {
  connector_.reset();
  listener_ = nullptr;
  refusal_ = cause;
  if (channel_) channel_->abort(cause);
}

}  // namespace hushring
