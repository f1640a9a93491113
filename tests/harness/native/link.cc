#include "harness/native/link.h"

#include <deque>

namespace hushring::testing {

Network loopbackNetwork(const Settings& settings, const JobKey& key, bool ipv6) {
  return {settings, key, chooseInterfaces(systemInterfaces(), "=lo", ipv6 ? "AF_INET6" : "AF_INET"), 1};
}

void waitUntil(const std::function<bool()>& step) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  while (!step()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("the test hangs");
    std::this_thread::yield();
  }
}

Link::Link(const Options& options)
    : sending(loopbackNetwork(options.sending, key, options.ipv6)),
      receiving(loopbackNetwork(options.receiving, key, options.ipv6)),
      listener(receiving.listen(0, {})),
      handle(listener->handle()) {
  if (options.meddler) handle.address = relay.emplace(handle.address, options.meddler).address();
}

Link::Link(const Options& options, Transport atSender, Transport atReceiver)
    : sending(options.sending, key, std::move(atSender), 1, Network::Striping::kOn),
      receiving(options.receiving, key, std::move(atReceiver), 1, Network::Striping::kOn),
      listener(receiving.listen(0, {})),
      handle(listener->handle()) {}

std::unique_ptr<Link> Link::connected(const Options& options) {
  auto link = std::make_unique<Link>(options);
  link->connect();
  return link;
}

void Link::connect(const std::function<void(Session&)>& alter) {
  const auto connector = sending.connect(0, handle, {});
  waitUntil([&] {
    if (auto session = connector->poll()) sender = sending.sender(0, std::move(*session), sending.hostWorkspace());
    return sender != nullptr;
  });
  waitUntil([&] {
    if (auto session = listener->poll()) {
      if (alter) alter(*session);
      receiver = receiving.receiver(0, std::move(*session), receiving.hostWorkspace());
    }
    return receiver != nullptr;
  });
}

std::vector<Buffer> Link::transfer(const std::vector<Buffer>& messages) {
  constexpr size_t kSpare = 100;
  std::vector<Buffer> arrived;
  arrived.reserve(messages.size());
  for (const Buffer& message : messages) arrived.emplace_back(message.size() + kSpare, 0xEE);
  std::deque<Channel::Request*> sends, receives;
  size_t sent = 0, received = 0;
  waitUntil([&] {
    if (const size_t next = sent + sends.size(); next < messages.size()) {
      auto* data = const_cast<uint8_t*>(messages[next].data());
      if (auto* request = sender->post(kHost, data, messages[next].size(), kTag)) sends.push_back(request);
    }
    if (const size_t next = received + receives.size(); next < messages.size()) {
      if (auto* request = receiver->post(kHost, arrived[next].data(), arrived[next].size(), kTag)) {
        receives.push_back(request);
      }
    }
    if (!sends.empty() && sender->test(*sends.front())) {
      sends.pop_front();
      ++sent;
    }
    if (const auto size = receives.empty() ? std::nullopt : receiver->test(*receives.front())) {
      receives.pop_front();
      Buffer& buffer = arrived[received++];
      EXPECT_EQ(Buffer(buffer.end() - kSpare, buffer.end()), Buffer(kSpare, 0xEE));
      buffer.resize(*size);
    }
    return sent == messages.size() && received == messages.size();
  });
  return arrived;
}

std::string outcomeOf(Channel& channel, Buffer& buffer, uint32_t tag) {
  return errorOf([&] {
    Channel::Request* request = channel.post(kHost, buffer.data(), buffer.size(), tag);
    waitUntil([&] { return channel.test(*request).has_value(); });
  });
}

}  // namespace hushring::testing
