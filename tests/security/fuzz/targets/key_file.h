// Key files, public keys and party files.
#pragma once

#include <set>

#include "coll/bootstrap/party_file.h"
#include "security/fuzz/files.h"
#include "security/fuzz/peer.h"

namespace hushring::fuzz::key_file {

inline constexpr size_t kKeyCharacters = 44;

inline bool keepsSecrets(std::string_view text, const std::function<void()>& parse) {
  const std::optional<Error> refusal = refusalOf(parse);
  if (!refusal) return true;
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  for (size_t end = text.find('=', kKeyCharacters - 1); end != std::string_view::npos; end = text.find('=', end + 1)) {
    const std::string_view key = text.substr(end + 1 - kKeyCharacters, kKeyCharacters);
    if (key.find_first_not_of(kDigits) < kKeyCharacters - 1) continue;
    require(std::string_view(refusal->what()).find(key) == std::string_view::npos, "no error holds a key");
  }
  return false;
}

inline bool run(Input& input) {
  static const MemoryFile file;
  const ConstBytes bytes = input.rest();
  const std::string_view text = asText(bytes);
  const std::string path = file.fill(bytes).path();

  const bool isKey = keepsSecrets(text, [&] {
    const auto line = JobKey::read(path).line();
    std::string narrow(text);
    std::erase(narrow, '\0');
    require(narrow.find(trim(asText(line))) != std::string::npos, "a key has one form");
    require(equalInConstantTime(JobKey::parse(line, "it").secret(), JobKey::parse(bytes, "it").secret()),
            "a key survives a round trip");
  });
  const bool isPublic = keepsSecrets(text, [&] {
    const PublicKey key = parsePublicKey(text, "it");
    require(parsePublicKey(formatPublicKey(key), "it") == key, "a public key survives a round trip");
  });
  const bool mayList = text.size() % 4 == 0 || text.find('{') != std::string_view::npos;  // loading one is slow
  const bool listsParties =
      mayList && keepsSecrets(text, [&] {
        const PartyFile parties = PartyFile::load(path);
        std::set<PublicKey> keys;
        for (const std::string& key : parties.publicKeys) keys.insert(parsePublicKey(key, "it"));
        require(keys.size() >= 2 && keys.size() == parties.publicKeys.size(), "parties have different keys");
        require(!parties.address.host.empty() && parties.address.port != 0, "a party file has an address");
        for (const auto& [party, address] : parties.addresses) {
          require(party < keys.size() && !address.host.empty() && address.port != 0, "a party's address is whole");
        }
      });
  require(isKey + isPublic + listsParties <= 1, "no text is of two kinds");
  return isKey || isPublic || listsParties;
}

inline std::vector<Buffer> seeds() {
  const auto line = keyOf().line();
  Seed little = Seed().bytes({0xFF, 0xFE}), big = Seed().bytes({0xFE, 0xFF});
  for (const uint8_t character : line) {
    little.bytes({character, 0});
    big.bytes({0, character});
  }
  const std::string first = formatPublicKey(keyOf(0).publicKey()), second = formatPublicKey(keyOf(1).publicKey());
  return {bufferOf(line),
          Seed().raw("\xEF\xBB\xBF ").raw(line),
          little,
          big,
          Seed().raw(first),
          Seed().raw(concat(R"({"version": 1, "address": "[fd00::7]:29500", "parties": [{"name": "a", "public_key": ")",
                            first, R"("}, /* b */ {"address": "b:29501", "public_key": ")", second, R"("}]})"))};
}

}  // namespace hushring::fuzz::key_file
