#include "api/handles.h"
#include "base/children.h"
#include "base/stats.h"
#include "coll/bootstrap/party_file.h"

using namespace hushring;
using namespace hushring::api;

namespace {

// The size of hushring_config in the first release. Fields are only ever added after it.
constexpr size_t kFirstConfigSize = offsetof(hushring_config, host_id) + sizeof(hushring_config::host_id);
constexpr uint64_t kLongestPatienceMs = uint64_t{1} << 40;  // 35 years, which still fit in nanoseconds

class CallersStore final : public Store {
 public:
  explicit CallersStore(const hushring_store& store) : store_(store) {
    if (!store.set || !store.get) throw Error(Error::kUsage, "the store needs both `set` and `get`");
  }

  void set(const std::string& key, ConstBytes value) override {
    if (const int status = store_.set(store_.context, key.c_str(), value.data(), value.size()); status != 0) {
      throw Error(Error::kSystem, "the store returned ", status, " for setting ", key);
    }
  }

  bool get(const std::string& key, Bytes value, Milliseconds wait) override {
    const int status =
        store_.get(store_.context, key.c_str(), value.data(), value.size(), static_cast<int>(wait.count()));
    if (status != 0 && status != 1) throw Error(Error::kSystem, "the store returned ", status, " for getting ", key);
    return status == 0;
  }

 private:
  const hushring_store& store_;
};

// A program may have been built against an older header, or a newer one.
hushring_config completed(const hushring_config* given) {
  hushring_config config = HUSHRING_CONFIG_INIT;
  if (!given) return config;
  if (given->struct_size < kFirstConfigSize || given->struct_size > sizeof config) {
    throw Error(Error::kUsage, "the configuration's struct_size is ", given->struct_size,
                ": it did not start as HUSHRING_CONFIG_INIT, or needs a later release than " HUSHRING_VERSION);
  }
  std::memcpy(&config, given, given->struct_size);
  return config;
}

template <class T>
std::optional<T> unlessDefault(int64_t value, const char* name) {
  if (value < -1) throw Error(Error::kUsage, "the configuration's ", name, " is ", value);
  return value == -1 ? std::nullopt : std::optional(static_cast<T>(value));
}

// The file as if it listed only the communicator's parties.
PartyFile narrowed(PartyFile file, const hushring_config& given) {
  if (given.size < 1) throw Error(Error::kUsage, "a list of parties needs the size");
  if (!file.addresses.empty() && !given.address && !given.store) file.addresses.try_emplace(0, file.address);
  PartyFile some{file.address};
  for (const int party : std::span(given.parties, given.size)) {
    if (party < 0 || static_cast<size_t>(party) >= file.publicKeys.size()) {
      throw Error(Error::kUsage, "the party file ", given.party_file, " has no party ", party);
    }
    if (file.addresses.contains(party)) some.addresses.emplace(some.publicKeys.size(), file.addresses.at(party));
    some.publicKeys.push_back(file.publicKeys[party]);
  }
  if (given.parties[0] == 0) return some;
  if (some.addresses.contains(0)) {
    some.address = some.addresses.at(0);
  } else if (given.size > 1 && !given.address && !given.store) {
    throw Error(Error::kUsage, "these parties meet at party ", given.parties[0], ", which needs an \"address\" in ",
                given.party_file);
  }
  return some;
}

void adoptPartyFile(const hushring_config& given, CommunicatorConfig& config) {
  if (given.public_keys) throw Error(Error::kUsage, "give public keys or a party file, not both");
  PartyFile file = PartyFile::load(given.party_file);
  if (given.parties) file = narrowed(std::move(file), given);
  const uint32_t parties = file.publicKeys.size();
  if (config.ranks.value_or(parties) != parties || config.rank.value_or(parties) >= parties) {
    throw Error(Error::kUsage, "the party file ", given.party_file, " lists parties 0 to ", parties - 1,
                ", and this is party ", given.rank, config.ranks ? concat(" of ", given.size) : "");
  }
  config.ranks = parties;
  config.addresses = std::move(file.addresses);
  if (!given.address && !given.store) {
    config.address = file.address;
    // Among parties with addresses, party 0 is likely to have no other than this one that the rest can reach.
    if (!config.addresses.empty()) config.addresses.try_emplace(0, file.address);
  }
  config.publicKeyOf = [keys = std::move(file.publicKeys)](uint32_t rank) { return keys[rank]; };
}

CommunicatorConfig translate(const hushring_config& given) {
  CommunicatorConfig config{.rank = unlessDefault<uint32_t>(given.rank, "rank"),
                            .ranks = unlessDefault<uint32_t>(given.size, "size"),
                            .name = given.name ? given.name : "",
                            .creation = unlessDefault<uint64_t>(given.creation, "creation"),
                            .device = unlessDefault<int>(given.device, "device")};
  if (given.key_file) config.keyFile = given.key_file;
  if (given.host_id) config.hostId = given.host_id;
  if (given.address) {
    config.address = parseHostAndPort(given.address);
    if (!config.address) {
      throw Error(Error::kUsage, "the address is \"", printable(given.address), "\", but must be HOST:PORT");
    }
  }
  if (const char* const* keys = given.public_keys) {
    config.publicKeyOf = [keys](uint32_t rank) { return keys[rank] ? keys[rank] : ""; };
  }
  if (given.parties && !given.party_file) throw Error(Error::kUsage, "a list of parties needs a party file");
  if (given.party_file) adoptPartyFile(given, config);
  return config;
}

}  // namespace

hushring_status hushring_comm_create(const hushring_config* config, hushring_comm** comm) {
  return guarded([&] {
    required(comm, "comm") = nullptr;
    const hushring_config given = completed(config);
    CommunicatorConfig translated = translate(given);
    std::optional<CallersStore> store;
    if (given.store) translated.store = &store.emplace(*given.store);
    if (store && given.store_timeout_ms > 0) {
      store->patience = Milliseconds(std::min(given.store_timeout_ms, kLongestPatienceMs));
    }

    guardAgainstForks();
    Runtime& runtime = Runtime::get();
    auto created = std::make_unique<hushring_comm>();
    created->communicator = runtime.join(translated);
    created->gpu = translated.device ? &runtime.gpu(*translated.device) : nullptr;
    created->algorithm = created->communicator->algorithm();
    printSummary(false);
    refreshStatsFile();
    *comm = created.release();
  });
}

hushring_status hushring_comm_destroy(hushring_comm* comm) {
  if (!comm || comm->communicator->inherited()) return HUSHRING_SUCCESS;
  return guarded([&] {
    const std::unique_ptr<hushring_comm> ending(comm);
    comm->communicator->close();
    writeStatsFile();
  });
}

hushring_status hushring_comm_abort(hushring_comm* comm) {
  return guarded([&] { required(comm, "comm").communicator->abort({Error::kUsage, "the communicator was aborted"}); });
}

int hushring_comm_rank(const hushring_comm* comm) { return comm ? static_cast<int>(comm->communicator->rank()) : -1; }

int hushring_comm_size(const hushring_comm* comm) { return comm ? static_cast<int>(comm->communicator->ranks()) : -1; }

int hushring_comm_nodes(const hushring_comm* comm) {
  return comm ? static_cast<int>(comm->communicator->layout().nodes()) : -1;
}

int hushring_comm_node_of(const hushring_comm* comm, int rank) {
  return rank >= 0 && rank < hushring_comm_size(comm) ? static_cast<int>(comm->communicator->layout().nodeOf(rank))
                                                      : -1;
}

hushring_status hushring_comm_set_algorithm(hushring_comm* comm, const char* algorithm) {
  return guarded([&] {
    const std::optional<Algorithm> named = algorithmNamed(&required(algorithm, "algorithm"));
    if (!named) {
      std::string names;
      for (const std::string_view name : kAlgorithmNames) names += concat(' ', name);
      throw Error(Error::kUsage, "the algorithm is \"", printable(algorithm), "\", but must be one of:", names);
    }
    required(comm, "comm").algorithm = *named;
  });
}

hushring_status hushring_comm_set_wait_hook(hushring_comm* comm, void (*hook)(void*), void* context) {
  return guarded([&] {
    required(comm, "comm").communicator->whileWaiting(hook ? [=] { hook(context); } : std::function<void()>());
  });
}

std::optional<hear::Options> MaskingChoice::options() const {
  using enum hear::Options::Floats;
  const int number = static_cast<int>(scheme);
  if (number < 0 || number > HUSHRING_MASK_NOTHING) throw Error(Error::kUsage, "there is no masking ", number);
  if (scheme == HUSHRING_MASK_FIXED_POINT) {
    if (parameter < hear::kLeastExponent || parameter > hear::kGreatestExponent) {
      throw Error(Error::kUsage, "the exponent is ", parameter, ", but must be from ", hear::kLeastExponent, " to ",
                  hear::kGreatestExponent);
    }
    return hear::Options{.floats = kFixedPoint, .exponent = parameter};
  }
  if (scheme == HUSHRING_MASK_HFP || scheme == HUSHRING_MASK_HFP_V2) {
    if (parameter < 0 || parameter > static_cast<int>(hear::kMaxGamma)) {
      throw Error(Error::kUsage, "gamma is ", parameter, ", but must be from 0 to ", hear::kMaxGamma);
    }
    return hear::Options{.floats = scheme == HUSHRING_MASK_HFP ? kHfp : kHfpV2,
                         .gamma = static_cast<unsigned>(parameter)};
  }
  if (parameter != 0) throw Error(Error::kUsage, "masking ", number, " has no parameter, and was given ", parameter);
  if (scheme == HUSHRING_MASK_NOTHING) return std::nullopt;
  return hear::Options{.floats = scheme == HUSHRING_MASK_OWN_EXPONENTS ? kOwnExponents : kSharedExponents};
}

hushring_status hushring_comm_set_masking(hushring_comm* comm, hushring_masking masking, int parameter) {
  return guarded([&] {
    const MaskingChoice choice{masking, parameter};
    if (choice.options() && !required(comm, "comm").communicator->hearSettings().on) {
      throw Error(Error::kUsage, "nothing is masked without HUSHRING_ALLREDUCE=hear");
    }
    required(comm, "comm").masking = choice;
  });
}
