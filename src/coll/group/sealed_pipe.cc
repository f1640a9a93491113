#include "coll/group/sealed_pipe.h"

namespace hushring {

SealedPipe::SealedPipe(const PipeContext& context, uint32_t peer, Traffic traffic, Address address,
                       const ListenerId& listener, Binding binding, Connector::Listening listening)
    : context_(context), peer_(peer), host_{false, traffic == Traffic::kPayload}, device_{true, host_.payload} {
  if (address.linkLocal()) address.scope = context.network.rails(context.interface).nic(0).index;
  const unsigned sockets = traffic == Traffic::kInternal ? 1 : context.network.socketsFor(context.interface);
  // Keys were compared in the member table, so the handle carries our own fingerprint.
  connector_.emplace(context.endpoint, Handle{address, listener, context.endpoint.key.fingerprint()},
                     std::move(binding), sockets, listening);
}

SealedPipe::SealedPipe(const PipeContext& context, uint32_t peer, Traffic traffic, Listener& listener)
    : context_(context),
      peer_(peer),
      host_{false, traffic == Traffic::kPayload},
      device_{true, host_.payload},
      listener_(&listener) {}

Error SealedPipe::withPeerRank(const Error& error) const { return {error.kind(), "rank ", peer_, ": ", error.what()}; }

bool SealedPipe::connect() {
  if (channel_) return true;
  try {
    if (!listener_) {
      dial();
    } else if (std::optional<Session> session = listener_->poll()) {
      auto receiver = context_.network.receiver(context_.interface, std::move(*session), context_.workspace);
      receiver->blockOnWrongTag();
      channel_ = std::move(receiver);
    }
  } catch (const Error& error) {
    throw withPeerRank(error);
  }
  if (channel_ && standsBy_) channel_->standBy();
  return channel_ != nullptr;
}

bool SealedPipe::arriving() {
  const auto lock = context_.endpoint.reactor.lock();
  return listener_ && !listener_->idle();
}

// A refused connection is reported only after a grace period: the peer has probably failed, and its own report of the
// cause makes a better error.
void SealedPipe::dial() {
  try {
    if (std::optional<Session> session = connector_ ? connector_->poll() : std::nullopt) {
      connector_.reset();
      channel_ = context_.network.sender(context_.interface, std::move(*session), context_.workspace);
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
    throw withPeerRank(error);
  }
}

std::optional<uint64_t> SealedPipe::poll() {
  if (requests_.empty()) return std::nullopt;
  try {
    const std::optional<uint64_t> bytes = channel_->test(*requests_[0]);
    if (bytes) requests_.pop();
    return bytes;
  } catch (const Error& error) {
    throw withPeerRank(error);
  }
}

void SealedPipe::abort(const Error& cause) {
  connector_.reset();
  listener_ = nullptr;
  refusal_ = cause;
  if (channel_) channel_->abort(cause);
}

}  // namespace hushring
