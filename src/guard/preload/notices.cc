#include "guard/preload/notices.h"

#include <unistd.h>

#include <cerrno>

#include "base/guard_notes.h"
#include "base/write_signals.h"
#include "guard/preload/imports.h"
#include "guard/preload/seen.h"

namespace hushring::guard {
namespace {

using Text = std::string_view;

template <size_t kBytes>
class Line {
 public:
  void add(Text text) {
    for (const char c : text) {
      if (size_ < kBytes) bytes_[size_++] = c;
    }
  }
  Text text() const { return {bytes_, size_}; }

 private:
  char bytes_[kBytes] = {};
  size_t size_ = 0;
};

// An unsealed connection to an address that is not yet known as a node's.
struct Suspect {
  Endpoint peer;
  Line<128> library;
  std::atomic<bool> written;
};

// Names for the stats, each kept once.
class Names {
 public:
  // True if the name is new.
  bool add(Text name) {
    if (!seen_.add(name)) return false;
    Entry& entry = entries_[count_++];  // there are as many as `seen_` can hold
    entry.name.add(firstOf(name, kNameBytes));
    entry.written = true;
    return true;
  }
  const char* at(size_t number) const {
    return number < kMost && entries_[number].written ? entries_[number].name.text().data() : nullptr;
  }

 private:
  static constexpr size_t kMost = 256, kNameBytes = 127;
  struct Entry {
    Line<kNameBytes + 1> name;  // ends in a zero
    std::atomic<bool> written;
  };

  Seen<kMost> seen_;
  std::array<Entry, kMost> entries_{};
  std::atomic<size_t> count_;
};

Names covered, uncovered;
Seen<256> printed, namedLibraries;
Seen<1 << 14> nodes;
Seen<256> suspected;  // an address and a library each
std::array<Suspect, 256> suspects;
std::atomic<size_t> suspectCount;

void report(Text library, const Endpoint& peer) {
  if (!namedLibraries.add(library)) return;
  noteUncovered(library);
  char host[INET6_ADDRSTRLEN] = {};
  inet_ntop(peer.v4() ? AF_INET : AF_INET6, &peer.ip.s6_addr[peer.v4() ? 12 : 0], host, sizeof host);
  const bool mpi = library.starts_with("libmpi") || library.starts_with("libopen-pal") || library == "mca_btl_tcp.so";
  warnOnce({library, " has connected to ", host,
            ", another node of this job, and that connection is not sealed; `hushring run ", mpi ? "--mpi" : "--seal ",
            mpi ? "" : library, "` on every node covers it"});
}

// What Hushring sends through UCX or a vendor's plugin is sealed already. An MPI may use the same libraries.
bool carriesOurRecords(Text library) {
  const auto chosen = [](Text word) {
    return equalInAnyCase(firstOf(variable("HUSHRING_TRANSPORT"), word.size()), word) ||
           equalInAnyCase(firstOf(variable("HUSHRING_API_TRANSPORT"), word.size()), word);
  };
  if (library.starts_with("libnccl-net")) return chosen("plugin");
  const bool ucx = library.starts_with("libucs.") || library.starts_with("libuct.");
  const bool ours = (ucx && chosen("ucx")) || ((ucx || library.starts_with("libfabric.")) && chosen("plugin"));
  return ours && !findLoadedObject([](const LoadedObject& each) { return definitionIn(each, "PMPI_Init"); });
}

bool isLoaded(Text name) {
  return findLoadedObject([&](const LoadedObject& each) { return Library::named(each).name == name; }).has_value();
}

// The name of the object's project if that reaches other nodes by RDMA, or nothing.
Text ownNetworkOf(const LoadedObject& object) {
  const Text name = Library::named(object).name, path = object.path;
  // PyTorch's CUDA wheels always load NVSHMEM. There it counts once it starts, which loads its own modules.
  if (name.starts_with("nvshmem_bootstrap") || name.starts_with("nvshmem_transport") ||
      (name.starts_with("libnvshmem") && !isLoaded("libtorch_nvshmem.so"))) {
    return "NVSHMEM";
  }
  if (name.starts_with("libnixl")) return "NIXL";
  const bool mooncake = name.starts_with("libmooncake") || name.starts_with("libtransfer_engine.") ||
                        path.find("/mooncake/engine.") != path.npos || path.find("/mooncake/store.") != path.npos;
  return mooncake ? "Mooncake" : "";
}

}  // namespace

void warnOnce(std::initializer_list<Text> parts) {
  Line<1024> line;
  line.add("hushring: warning: ");
  for (const Text part : parts) {
    for (const char& c : part) line.add(c >= ' ' && c <= '~' ? Text(&c, 1) : "?");
  }
  line.add("\n");
  if (!printed.add(line.text())) return;
  const int cause = errno;
  {
    const WriteSignalsDropped dropped;
    [[maybe_unused]] const ssize_t ignored = write(STDERR_FILENO, line.text().data(), line.text().size());
  }
  errno = cause;
}

void noteNode(const Endpoint& node) {
  if (!nodes.add(node.ipBytes())) return;
  for (const Suspect& suspect : std::span(suspects).first(suspectCount)) {
    if (suspect.written && suspect.peer.ipBytes() == node.ipBytes()) report(suspect.library.text(), node);
  }
}

void noteConnectionInClear(const Library& library, const Endpoint& peer) {
  if (carriesOurRecords(library.name)) return;
  Line<256> key;
  key.add(peer.ipBytes());
  key.add(library.name);
  if (suspected.add(key.text())) {
    Suspect& suspect = suspects[suspectCount++];  // there are as many as `suspected` can hold
    suspect.peer = peer;
    suspect.library.add(library.name);
    suspect.written = true;
  }
  if (const std::optional<Endpoint> master = Endpoint::ofHost(variable("MASTER_ADDR"))) noteNode(*master);
  if (nodes.has(peer.ipBytes())) report(library.name, peer);
}

void noteLoaded(const LoadedObject& object) {
  const Text network = ownNetworkOf(object);
  if (network.empty()) return;
  noteUncovered(network);
  warnOnce({network, " is loaded, and what it sends between nodes is not sealed"});
}

void noteCovered(Text library) { covered.add(library); }

void noteUncovered(Text what) { uncovered.add(what); }

}  // namespace hushring::guard

extern "C" [[gnu::visibility("default")]] const char* hushring_guard_note(hushring::GuardNote kind, size_t number) {
  using namespace hushring;
  if (kind == GuardNote::kScope) return number == 0 ? guard::scopeName() : nullptr;
  return (kind == GuardNote::kCovered ? guard::covered : guard::uncovered).at(number);
}
