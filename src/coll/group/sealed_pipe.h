// A pipe over a sealed channel, which it makes at first use.
#pragma once

#include "base/awake_timer.h"
#include "coll/group/pipe.h"
#include "net/network.h"

namespace hushring {

// What a pipe needs to make its channel.
struct PipeContext {
  Endpoint endpoint;
  Network& network;
  size_t interface;
  Workspace& workspace;
};

class SealedPipe final : public Pipe {
 public:
  enum class Traffic { kPayload, kInternal };  // the byte counters leave out the library's own messages

  // Sends.
  SealedPipe(const PipeContext& context, uint32_t peer, Traffic traffic, Address address, const ListenerId& listener,
             Binding binding, Connector::Listening listening);
  // Receives.
  SealedPipe(const PipeContext& context, uint32_t peer, Traffic traffic, Listener& listener);

  bool post(const Message& message) override;
  std::optional<uint64_t> poll() override;
  void abort(const Error& cause) override;
  Control* control() override { return channel_ ? &channel_->control() : nullptr; }
  bool needsPeerMonitor() override { return listener_ && wanted_ && !connect(); }
  bool arriving() override;
  void standBy() override { standsBy_ = true; }

  // Works towards the connection, and returns whether it is up.
  bool connect();

 private:
  void dial();
  Error withPeerRank(const Error& error) const;

  const PipeContext context_;
  const uint32_t peer_;
  const Region host_, device_;
  Region masked_;                                                   // a lane has one masker
  AwakeTimer grace_{graceFor(context_.endpoint.settings.timeout)};  // before a refusal is reported
  std::optional<Connector> connector_;
  std::optional<Error> refusal_;
  Listener* listener_ = nullptr;
  bool wanted_ = false, standsBy_ = false;
  std::unique_ptr<Channel> channel_;
  Ring<Channel::Request*, Channel::kMaxRequests> requests_;
};

}  // namespace hushring
