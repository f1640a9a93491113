// The aggregator with hostile members, and a member with a hostile aggregator.
#pragma once

#include <deque>

#include "coll/aggregator/client.h"
#include "coll/aggregator/server.h"
#include "security/fuzz/peer.h"

namespace hushring::fuzz::aggregation {

using namespace aggregator;

struct Frame {
  Fields fields;
  Buffer body;

  // The body repeats a text for as long as the fields say.
  static Frame from(Input& input, const Fields& usual) {
    Frame frame{usual.bent(input), input.text()};
    const size_t bytes = std::min<uint64_t>(frame.fields.bytes, kFrameBytes + 1);
    if (frame.body.empty()) frame.body = {0};
    while (frame.body.size() < bytes) append(frame.body, Buffer(frame.body));
    frame.body.resize(bytes);
    return frame;
  }

  Buffer seal(Sealer& headers) const { return Seed().raw(headers.record(fields)).raw(body); }
  bool isLike(const Frame& other) const {
    return fields.is(RecordKind::kMasked) && fields.segments == other.fields.segments &&
           fields.tag == other.fields.tag && fields.bytes == other.fields.bytes;
  }
};

inline Fields codewordsOf(Input& input) {
  return {RecordKind::kMasked, 0, input.number<uint16_t>(), 0, input.number<uint16_t>() + uint64_t{1}};
}

// The server has threads of its own, so this waits in real time.
inline void await(const std::vector<Line*>& lines, const std::function<bool()>& done) {
  for (;;) {
    std::vector<pollfd> events;
    for (Line* line : lines) {
      line->pump();
      const short wanted = POLLIN | (line->unsent.empty() ? 0 : POLLOUT);
      if (!line->ended) events.push_back({line->socket->descriptor(), wanted});
    }
    if (done() || events.empty()) return;
    require(poll(events.data(), events.size(), 120'000) != 0, "the aggregator answers");
  }
}

// One member, whose handshake is done.
struct Client {
  Client(Line connected, const NoiseKeys& keys)
      : line(std::move(connected)),
        out(keys.fromInitiator, "hushring frames", Cipher::kAes256Gcm),
        in({keys.fromResponder, "hushring frames", Cipher::kAes256Gcm}, kMaxRekeyBytes) {}

  // Takes the frames that are whole off the line.
  void read() {
    while (arriving || line.heard.size() >= kHeaderBytes) {
      if (!arriving) {
        Buffer sealed = line.take(kHeaderBytes);
        arriving = in.open(sealed);
      }
      if (line.heard.size() < arriving->bytes) return;
      Buffer body = line.take(arriving->bytes);
      if (arriving->kind == RecordKind::kMasked) totals.push_back(std::move(body));
      arriving.reset();
    }
  }

  Line line;
  Sealer out;
  HeaderStream in;
  std::optional<Header> arriving;
  std::vector<Buffer> totals;
};

inline Client enrol(const Server& server, ConstBytes application) {
  NoiseHandshake noise = aggregator::handshake(Role::kInitiator, admissionKey(""));
  Line line = Line::to(server.address());
  line.send(openingOf(noise, kListener, application));
  await({&line}, [&] { return line.heard.size() > kNoiseOverhead; });
  require(line.heard.size() > kNoiseOverhead, "the aggregator goes on answering handshakes");
  noise.read(ConstBytes(line.take(1 + kNoiseOverhead)).subspan(1), {});
  return Client(std::move(line), noise.split());
}

// The total of one frame from each member, if they have one. It is empty if the order of combining could change it.
inline std::optional<Buffer> totalOf(const std::vector<Frame>& frames) {
  const Fields& fields = frames[0].fields;
  Arithmetic step;
  if (!std::ranges::all_of(frames, [&](const Frame& each) { return each.isLike(frames[0]); }) ||
      fields.bytes > kFrameBytes ||
      !accepts([&] { step = combinationOf({fields.kind, false, fields.segments, fields.tag, fields.bytes}); })) {
    return std::nullopt;
  }
  if (step.op >= ReduceOp::kMergeExponents) return Buffer();
  Buffer total = frames[0].body;
  step.left = step.to = total.data();
  for (const Frame& frame : std::span(frames).subspan(1)) {
    step.right = frame.body.data();
    computeOnHost(step);
  }
  return total;
}

inline bool serve(Input& input) {
  constexpr size_t kMostMembers = 3;
  const Server server(kLoopback, admissionKey(""), baseSettings(),
                      {.memoryBytes = Team::bytesFor(kMostMembers) * 2, .connections = 8, .candidates = 8});

  // Whatever these do, the team below is served.
  std::deque<Client> strangers;
  for (unsigned count = input.below(5); count > 0; --count) {
    auto application = input.array<JoinRequest::Encoded>();
    application[0] |= 1;
    Client& stranger = strangers.emplace_back(enrol(server, application));
    Buffer first = Frame::from(input, {RecordKind::kJoin}).seal(stranger.out);
    input.damage(first);
    stranger.line.send(first);
  }
  const uint32_t members = 1 + input.below(kMostMembers);
  std::deque<Client> team;
  std::vector<Line*> lines;
  for (uint32_t member = 0; member < members; ++member) {
    Client& client = team.emplace_back(enrol(server, JoinRequest{{}, members, member, kTimeout}.encode()));
    client.line.send(client.out.record({RecordKind::kJoin}));
    lines.push_back(&client.line);
  }

  std::vector<Buffer> due;
  bool valid = true;
  for (size_t bytes = 0; !input.empty() && bytes < 1 << 20; bytes += 16 << 10) {
    const Fields usual = codewordsOf(input);
    std::vector<Frame> frames;
    for (Client& client : team) client.line.send(frames.emplace_back(Frame::from(input, usual)).seal(client.out));
    std::optional<Buffer> total = valid ? totalOf(frames) : std::nullopt;
    valid = total.has_value();
    if (total) due.push_back(std::move(*total));
    bytes += usual.bytes;
  }
  const auto served = [&] {
    for (Client& client : team) client.read();
    return std::ranges::all_of(team, [&](const Client& client) { return client.totals.size() >= due.size(); });
  };
  await(lines, [&] { return valid && served(); });  // or until the team has failed
  const bool all = served();
  require(all || !valid || strangers.size() > 1, "a team that keeps to the protocol gets its totals");
  for (const Client& client : team) {
    require(client.totals.size() <= due.size(), "only frames that make sense and agree have a total");
    for (size_t i = 0; i < client.totals.size(); ++i) {
      require(due[i].empty() || client.totals[i] == due[i], "a total is right");
    }
  }
  return all && valid;
}

struct AnyMemory final : MaskedMemory {
  bool holds(ConstBytes) const override { return true; }
};

inline Network& networkWithAggregator() {
  Settings settings = baseSettings();
  settings.hear = true;
  settings.aggregators = {kWellKnown.text()};
  static Network* const network = makeNetwork(settings, kTcp);
  return *network;
}

inline bool lie(Input& input) {
  Network& network = networkWithAggregator();
  const Identity identity{.ranks = 2, .key = keyOf()};
  LocalMember local(network, 0, identity, "", Algorithm::kAuto);
  Member other = local.row;
  other.host[0] ^= 1;
  const MemberTable table = {local.row.encode(), other.encode()};
  Group group(identity, std::move(local), table, network.hostWorkspace(), nullptr);

  Buffer contribution(1 + input.number<uint32_t>() % (2 * kFrameBytes)), total(contribution.size()), sent;
  ListeningSocket port(kWellKnown, {kWellKnown.port, kWellKnown.port});
  Line line;
  bool damaged = false;
  WhileWaiting waiting([&] {
    if (std::unique_ptr<Socket> socket = port.accept()) line = {std::move(socket)};
    line.pump();
    if (input.empty() || line.heard.size() != kOpeningBytes || !sent.empty()) return line.heard.clear();
    NoiseHandshake noise = aggregator::handshake(Role::kResponder, admissionKey(""));
    Buffer reply = replyTo(line, noise, {});
    Sealer headers(noise.split().fromResponder, "hushring frames", Cipher::kAes256Gcm);
    Fields usual{RecordKind::kJoin};
    for (unsigned count = input.below(8); count > 0; --count) {
      const Frame frame = Frame::from(input, usual);
      append(reply, frame.seal(headers));
      if (frame.fields.is(RecordKind::kMasked)) append(sent, frame.body);
      usual = {RecordKind::kMasked, 0, 0, 0, std::min(total.size() - std::min(total.size(), sent.size()), kFrameBytes)};
    }
    damaged = input.damage(reply);
    line.send(reply);
    if (input.flag()) line = {};
  });
  return accepts([&] {
    join(group, Secret(), 1);
    const AnyMemory memory;
    const Route route{identity.ranks, kFirstCollectiveLane};
    require(group.to(route).post({.data = contribution.data(), .bytes = total.size(), .masked = &memory}) &&
                group.from(route).post({.data = total.data(), .bytes = total.size(), .masked = &memory}),
            "a first message has room");
    while (!group.from(route).poll()) waiting.wait();
    sent.resize(std::min(sent.size(), total.size()));
    require(sent.size() == total.size() && (damaged || sent == total), "a total is made of the frames that were due");
  });
}

inline bool run(Input& input) { return input.flag() ? serve(input) : lie(input); }

inline std::vector<Buffer> seeds() {
  const Buffer codewords = bufferOf(asBytes("any bytes will do as words"));
  std::vector<Buffer> all;
  for (const uint32_t bytes : {48U, uint32_t{kFrameBytes + 48}}) {
    Seed seed = Seed().bytes({0}).number(bytes - 1).bytes({3});
    for (unsigned frame = 0; frame < 3; ++frame) seed.unbent(kHeaderFieldBytes).text(codewords);
    all.push_back(seed.undamaged().bytes({0}));
  }
  using enum DataType;
  for (const DataType type : {kUint32, kFloat16, kUint128, kFirstHfp}) {
    Seed seed = Seed().bytes({1, 1}).raw(JoinRequest{{1}, 2, 0, kTimeout}.encode());
    seed.unbent(kHeaderFieldBytes).text({}).undamaged().bytes({1});
    for (unsigned frame = 0; frame < 2; ++frame) {
      seed.bytes({static_cast<unsigned>(type), 0, 0, 95})
          .unbent(0)
          .text(codewords)
          .unbent(kHeaderFieldBytes)
          .text(codewords);
    }
    all.push_back(seed);
  }
  return all;
}

}  // namespace hushring::fuzz::aggregation
