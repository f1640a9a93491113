// What comes with no authentication: handles, a broken rank's notice, preambles, and addresses in both forms.
#pragma once

#include "crypto/primitives.h"
#include "nccl/broken_handle.h"
#include "net/connection/wire.h"
#include "security/fuzz/input.h"

namespace hushring::fuzz::handle {

// Anyone can compute it, so it keeps out no attacker, and must not keep out the fuzzer.
inline void mendChecksum(Bytes handle) {
  constexpr size_t kCovered = 56;
  Reader(sha256({handle.first(kCovered)})).bytes(handle.subspan(kCovered, sizeof(Handle::Encoded) - kCovered));
}

inline void checkAddress(const Address& address) {
  require(decodeRoute(encodeRoute(address)).text() == address.text(), "a route keeps its address");
  sockaddr_storage storage{};
  address.to(storage);
  require(Address::from(reinterpret_cast<sockaddr&>(storage)).value_or(Address()).text() == address.text(),
          "the system gets the same address");
  const HostAndPort parsed = parseHostAndPort(address.text()).value_or(HostAndPort{address.host(), 0});
  require(parsed.host == address.host() && parsed.port == address.port, "an address reads as it is shown");
}

inline bool run(Input& input) {
  const bool mended = !input.flag();
  auto bytes = input.array<Handle::Encoded>();
  Handle::Encoded right = bytes;
  mendChecksum(right);
  if (mended) bytes = right;

  if (const std::optional<Preamble> preamble = Preamble::decode(bytes)) {
    Handle::Encoded again = bytes;
    preamble->encode(again);
    require(again == bytes, "a preamble has one form");
  }
  accepts([&] { checkAddress(decodeRoute(input.text())); });
  return accepts([&] {
    nccl::refuseBrokenHandle(bytes);
    const Handle handle = Handle::decode(bytes);
    constexpr size_t kUsed = 53;
    require(bytes == right, "a handle with a wrong checksum is refused");
    require(std::equal(bytes.begin(), bytes.begin() + kUsed, handle.encode().begin()), "a handle has one form");
    checkAddress(handle.address);
  });
}

inline std::vector<Buffer> seeds() {
  std::vector<Buffer> all;
  for (const Address& address : {Address{false, {192, 0, 2, 7}, 40'000}, Address{true, {0xfe, 0x80, 0, 1}, 1}}) {
    all.push_back(Seed().bytes({0}).raw(Handle{address, {1, 2}, {3, 4}}.encode()).text(encodeRoute(address)));
  }
  return all;
}

}  // namespace hushring::fuzz::handle
