#include "harness/native/mock_verbs.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <span>
#include <sstream>
#include <string>
#include <utility>

#include "harness/native/mock_verbs_objects.h"

#undef ibv_query_port

namespace {

using namespace mock_verbs;

constexpr size_t kTrialBytes = 8192;
constexpr int kEveryDevice = 9;

void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "mock verbs: the caller broke a rule: %s\n", rule);
  std::abort();
}

struct Library {
  std::mutex mutex;
  std::map<std::string, long, std::less<>> words;
  std::map<uint32_t, Region*> regions;
  std::map<const uint8_t*, std::vector<uint8_t>> carried;  // what was last sent or written, by a GPU's view
  std::array<ibv_device, 8> devices{};
  uint32_t lastKey = 0, lastNumber = 0;
  pid_t process = 0;  // a forked child needs a file of its own
  int file = -1, tap = -1;
  std::atomic<size_t> flipAt = 0;
};
Library& library = *new Library;  // threads may outlive the static destructors

void configure(const char* text) {
  const std::lock_guard lock(library.mutex);
  library.words.clear();
  std::istringstream list(text ? text : "");
  for (std::string word; list >> word;) {
    const size_t equals = word.find('=');
    library.words[word.substr(0, equals)] = equals == std::string::npos ? 1 : std::stol(word.substr(equals + 1));
  }
}

long word(std::string_view name, long otherwise = 0) {
  const std::lock_guard lock(library.mutex);
  const auto found = library.words.find(name);
  return found == library.words.end() ? otherwise : found->second;
}

template <class T>
T* refuse(int cause) {
  errno = cause;
  return nullptr;
}

int numberOf(const ibv_context* context) { return static_cast<int>(context->device - library.devices.data()); }

int sharedFile() {
  const std::lock_guard lock(library.mutex);
  if (std::exchange(library.process, getpid()) != getpid()) library.file = memfd_create("mock-verbs", MFD_CLOEXEC);
  return library.file;
}

Inbox* mapInbox(int file, uint32_t number) {
  void* const memory = mmap(nullptr, sizeof(Inbox), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, file,
                            static_cast<off_t>(number * sizeof(Inbox)));
  return memory == MAP_FAILED ? nullptr : static_cast<Inbox*>(memory);
}

// Where the CPU reaches a part, and whether that is on the GPU.
std::pair<uint8_t*, bool> locate(const ibv_qp* queuePair, const ibv_sge& part) {
  const std::lock_guard lock(library.mutex);
  const auto found = library.regions.find(part.lkey);
  require(found != library.regions.end() && found->second->pd == queuePair->pd, "a key of another domain, or of none");
  const Region& region = *found->second;
  const uint64_t offset = part.addr - reinterpret_cast<uintptr_t>(region.addr);
  require(offset < region.length && part.length <= region.length - offset, "a buffer outside its region");
  return {region.view + offset, region.onDevice()};
}

void noteCarried(const void* place, size_t bytes) {
  const std::lock_guard lock(library.mutex);
  auto& [view, known] = *std::prev(library.carried.upper_bound(static_cast<const uint8_t*>(place)));
  const size_t offset = static_cast<const uint8_t*>(place) - view;
  known.resize(std::max(known.size(), offset + bytes));
  std::memcpy(&known[offset], place, bytes);
}

bool holdsOnlyWhatWasCarried() {
  const std::lock_guard lock(library.mutex);
  return std::ranges::all_of(library.regions, [](const auto& entry) {
    if (!entry.second->onDevice()) return true;
    std::vector<uint8_t>& known = library.carried.at(entry.second->view);
    known.resize(entry.second->length);
    return std::memcmp(known.data(), entry.second->view, known.size()) == 0;
  });
}

void tamper(std::span<uint8_t> message) {
  if (size_t offset = library.flipAt; offset != 0 && offset < message.size() && library.flipAt.exchange(0) != 0) {
    message[offset] ^= 1;
  }
  require(library.tap < 0 || write(library.tap, message.data(), message.size()) >= 0, "the tap cannot be written");
}

bool isTrial(std::span<const uint8_t> message) {
  return message.size() == kTrialBytes && std::ranges::count(message, 0) == kTrialBytes;
}

// Returns the status, or nothing ever if the pair is stuck.
ibv_wc_status deliver(QueuePair& pair, const ibv_send_wr& request) {
  const int device = numberOf(pair.context);
  const long dead = word("dead", -1);
  pair.stuck |=
      !pair.toItself && (dead == device || dead == kEveryDevice || (word("rails_only") && pair.peerDevice != device));
  if (pair.stuck || !pair.peer || pair.peer->state == Inbox::kGone) return IBV_WC_RETRY_EXC_ERR;
  Inbox& inbox = *pair.peer;
  require(inbox.state != Inbox::kNew, "a send to a queue pair that is not ready");
  require(inbox.arrived < inbox.posted, "a send for which no receive is posted");
  const size_t place = inbox.arrived % inbox.depth;
  size_t bytes = 0;
  for (const ibv_sge& part : std::span(request.sg_list, request.num_sge)) {
    const auto [from, onDevice] = locate(&pair, part);
    require(part.length > 0 && bytes + part.length <= kLargestMessage, "an empty part, or too long a message");
    if (auto& invisible = static_cast<CompletionQueue*>(pair.send_cq)->invisible; onDevice && pair.toItself) {
      for (const auto& [to, held] : invisible) noteCarried(std::memcpy(to, held.data(), held.size()), held.size());
      invisible.clear();
      ++mockVerbs.flushes;
    }
    std::memcpy(inbox.messages[place] + bytes, from, part.length);
    if (onDevice) noteCarried(from, part.length);
    bytes += part.length;
    (onDevice ? mockVerbs.deviceBytes : mockVerbs.hostBytes) += part.length;
  }
  if (!isTrial({inbox.messages[place], bytes}) && !pair.toItself) {
    ++mockVerbs.messages;
    mockVerbs.sentFrom[device] += bytes;
    tamper({inbox.messages[place], bytes});
    if (mockVerbs.meddler && bytes > 0) {
      std::vector<uint8_t> message(inbox.messages[place], inbox.messages[place] + bytes);
      mockVerbs.meddler(message);
      if (message.empty() && !word("keeps_empty")) return IBV_WC_SUCCESS;
      bytes = std::min(message.size(), kLargestMessage);
      std::copy_n(message.begin(), bytes, inbox.messages[place]);
    }
  }
  inbox.sizes[place] = bytes;
  ++inbox.arrived;
  return IBV_WC_SUCCESS;
}

int mockPostSend(ibv_qp* queuePair, ibv_send_wr* request, ibv_send_wr**) {
  auto& pair = *static_cast<QueuePair*>(queuePair);
  auto& completions = *static_cast<CompletionQueue*>(pair.send_cq);
  for (; request; request = request->next) {
    require(pair.state == IBV_QPS_RTS && request->opcode == IBV_WR_SEND, "anything but a SEND on a connected pair");
    require(++pair.sending <= pair.limits.max_send_wr, "a full send queue");
    require(std::cmp_less_equal(request->num_sge, pair.limits.max_send_sge), "too many parts");
    const ibv_wc_status status = deliver(pair, *request);
    if (pair.stuck ? !word("reports_loss") : word("no_acks")) continue;
    completions.sent.emplace_back(&pair, ibv_wc{.wr_id = request->wr_id, .status = status, .opcode = IBV_WC_SEND});
  }
  return 0;
}

int mockPostReceive(ibv_qp* queuePair, ibv_recv_wr* request, ibv_recv_wr**) {
  auto& pair = *static_cast<QueuePair*>(queuePair);
  for (; request; request = request->next) {
    require(pair.state != IBV_QPS_RESET && request->num_sge == 1, "a receive on a new pair, or not of one part");
    require(pair.receives.size() < pair.limits.max_recv_wr, "a full receive queue");
    locate(&pair, *request->sg_list);
    pair.receives.push() = {request->wr_id, *request->sg_list};
    mockVerbs.postedBytes += request->sg_list->length;
    ++pair.inbox->posted;
  }
  return 0;
}

ibv_wc takeArrival(QueuePair& pair, CompletionQueue& completions) {
  const Receive receive = pair.receives[0];
  pair.receives.pop();
  mockVerbs.postedBytes -= receive.buffer.length;
  const size_t place = pair.taken++ % pair.inbox->depth;
  const std::span<const uint8_t> message(pair.inbox->messages[place], pair.inbox->sizes[place]);
  if (message.size() > receive.buffer.length) return {.wr_id = receive.id, .status = IBV_WC_LOC_LEN_ERR};
  const auto [to, onDevice] = locate(&pair, receive.buffer);
  if (onDevice) {
    completions.invisible.push_back({to, {message.begin(), message.end()}});
  } else {
    // A port's trials all land in one buffer, which nobody reads. A NIC's writes to it are no data race.
    std::unique_lock lock(library.mutex, std::defer_lock);
    if (isTrial(message)) lock.lock();
    std::ranges::copy(message, to);
  }
  (onDevice ? mockVerbs.deviceBytes : mockVerbs.hostBytes) += message.size();
  return {.wr_id = receive.id, .opcode = IBV_WC_RECV, .byte_len = static_cast<uint32_t>(message.size())};
}

int mockPollCompletions(ibv_cq* queue, int most, ibv_wc* done) {
  auto& completions = *static_cast<CompletionQueue*>(queue);
  int waiting = static_cast<int>(completions.sent.size()), count = 0;
  for (QueuePair* pair : completions.members) {
    waiting += static_cast<int>(pair->inbox->arrived - pair->taken);
    while (count < most && pair->taken < pair->inbox->arrived) done[count++] = takeArrival(*pair, completions);
  }
  require(waiting <= queue->cqe, "a full completion queue");
  const auto sent = std::span(completions.sent).first(std::min<size_t>(most - count, completions.sent.size()));
  for (const auto& [pair, outcome] : sent) {
    --pair->sending;
    done[count++] = outcome;
  }
  completions.sent.erase(completions.sent.begin(), completions.sent.begin() + std::ssize(sent));
  return count;
}

template <auto kCall, class... Arguments>
int announced(Arguments... arguments) {
  if (mockVerbs.aroundDataPath) mockVerbs.aroundDataPath(true);
  const int result = kCall(arguments...);
  if (mockVerbs.aroundDataPath) mockVerbs.aroundDataPath(false);
  return result;
}

ibv_mr* addRegion(ibv_pd* domain, void* address, size_t bytes, unsigned access, void* view) {
  require(!(access & ~(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_RELAXED_ORDERING)), "a region with remote access");
  require(reinterpret_cast<uintptr_t>(address) % getpagesize() == 0, "part of a page");
  const std::lock_guard lock(library.mutex);
  const uint32_t key = ++library.lastKey;
  if (view != address) library.carried.try_emplace(static_cast<uint8_t*>(view));
  return library.regions[key] =
             new Region{{domain->context, domain, address, bytes, 0, key}, static_cast<uint8_t*>(view)};
}

// Null unless it is softgpu's.
void* viewOfDevice(void* address, size_t bytes) {
  const auto reach = reinterpret_cast<void* (*)(const void*, size_t)>(dlsym(RTLD_DEFAULT, "softgpu_dma_pointer"));
  return reach ? reach(address, bytes) : nullptr;
}

bool cpuCanRead(void* address) {
  uint8_t byte = 0;
  const iovec to{&byte, 1}, from{address, 1};
  return process_vm_readv(getpid(), &to, 1, &from, 1, 0) == 1 || errno != EFAULT;
}

void writeStats() {
  FILE* const file = std::getenv("MOCK_VERBS_STATS") ? std::fopen(std::getenv("MOCK_VERBS_STATS"), "w") : nullptr;
  if (!file) return;
  std::fprintf(file, R"({"host_bytes": %lu, "device_bytes": %lu, "flushes": %lu, "dmabuf": %lu, "peermem": %lu, )",
               mockVerbs.hostBytes.load(), mockVerbs.deviceBytes.load(), mockVerbs.flushes.load(),
               mockVerbs.dmaBufRegions.load(), mockVerbs.peerMemoryRegions.load());
  std::fprintf(file, R"("only_carried": %d})", holdsOnlyWhatWasCarried());
  std::fclose(file);
}

}  // namespace

extern "C" {

hushring::testing::MockVerbs mockVerbs{configure, holdsOnlyWhatWasCarried};

[[maybe_unused]] static const int kBegun = [] {
  configure(std::getenv("MOCK_VERBS"));
  if (const char* file = std::getenv("WIRETAP_FILE")) library.tap = open(file, O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (const char* offset = std::getenv("WIRETAP_FLIP")) library.flipAt = std::strtoul(offset, nullptr, 10);
  return std::atexit(writeStats);
}();

int ibv_fork_init() { return 0; }

const char* ibv_wc_status_str(ibv_wc_status status) {
  return status == IBV_WC_RETRY_EXC_ERR ? "transport retry counter exceeded" : "local length error";
}

ibv_device** ibv_get_device_list(int* count) {
  *count = static_cast<int>(word("devices", 2));
  auto** const list = new ibv_device*[*count + 1]();
  const char* const folder = std::getenv("MOCK_VERBS_SYSFS");
  for (int number = 0; number < *count; ++number) {
    ibv_device& device = *(list[number] = &library.devices.at(number));
    device.transport_type = IBV_TRANSPORT_IB;
    std::snprintf(device.name, sizeof device.name, "mock%d", number);
    std::snprintf(device.ibdev_path, sizeof device.ibdev_path, "%s/mock%d", folder ? folder : "/nowhere", number);
  }
  return list;
}

void ibv_free_device_list(ibv_device** list) { delete[] list; }

ibv_context* ibv_open_device(ibv_device* device) {
  auto* const context = new ibv_context{.device = device};
  context->ops.poll_cq = announced<mockPollCompletions>;
  context->ops.post_send = announced<mockPostSend>;
  context->ops.post_recv = announced<mockPostReceive>;
  return context;
}

int ibv_close_device(ibv_context* context) {
  delete context;
  return 0;
}

int ibv_query_device(ibv_context*, ibv_device_attr* facts) {
  *facts = {.phys_port_cnt = 1};
  return 0;
}

// A peer finds the shared file by the process in a GID, and the descriptor in a LID.
int ibv_query_port(ibv_context*, uint8_t, _compat_ibv_port_attr* older) {
  auto& facts = *reinterpret_cast<ibv_port_attr*>(older);
  facts.state = word("down") ? IBV_PORT_DOWN : IBV_PORT_ACTIVE;
  facts.active_mtu = IBV_MTU_4096;
  facts.gid_tbl_len = 5;
  facts.lid = sharedFile();
  facts.link_layer = word("infiniband") ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET;
  facts.flags = IBV_QPF_GRH_REQUIRED;
  return 0;
}

// As on a ConnectX: two link-local, two of IPv4, and a free entry.
int ibv_query_gid(ibv_context* context, uint8_t, int index, ibv_gid* gid) {
  *gid = {};
  if (index > 3) return index == 4 ? 0 : -1;
  const uint32_t place = getpid() << 3 | numberOf(context);
  std::memcpy(gid->raw + (index < 2 ? 0 : 10), index < 2 ? "\xfe\x80" : "\xff\xff", 2);
  std::memcpy(gid->raw + 12, &place, sizeof place);
  return 0;
}

ibv_pd* ibv_alloc_pd(ibv_context* context) { return new ibv_pd{context}; }

int ibv_dealloc_pd(ibv_pd* domain) {
  const std::lock_guard lock(library.mutex);
  for (const auto& [key, region] : library.regions) require(region->pd != domain, "a domain ends before its region");
  delete domain;
  return 0;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* domain, void* address, size_t bytes, uint64_t, unsigned access) {
  if (cpuCanRead(address)) {
    if (std::cmp_greater(bytes, word("lockable", INT64_MAX))) return refuse<ibv_mr>(ENOMEM);
    return addRegion(domain, address, bytes, access, address);
  }
  void* const view = word("no_peermem") ? nullptr : viewOfDevice(address, bytes);
  if (!view) return refuse<ibv_mr>(EFAULT);
  ++mockVerbs.peerMemoryRegions;
  return addRegion(domain, address, bytes, access, view);
}

// softgpu's DMA-BUF is a file that holds the address and the size of its range.
ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* domain, uint64_t offset, size_t bytes, uint64_t address, int file, int access) {
  std::array<uint64_t, 2> range{};
  if (word("no_dmabuf") || pread(file, range.data(), sizeof range, 0) != sizeof range)
    return refuse<ibv_mr>(EOPNOTSUPP);
  require(offset + bytes <= range[1], "a region beyond its DMA-BUF");
  ++mockVerbs.dmaBufRegions;
  return addRegion(domain, reinterpret_cast<void*>(address), bytes, access,
                   viewOfDevice(reinterpret_cast<void*>(range[0] + offset), bytes));
}

int ibv_dereg_mr(ibv_mr* region) {
  const std::lock_guard lock(library.mutex);
  library.regions.erase(region->lkey);
  delete static_cast<Region*>(region);
  return 0;
}

ibv_cq* ibv_create_cq(ibv_context* context, int entries, void*, ibv_comp_channel*, int) {
  auto* const completions = new CompletionQueue{{.context = context, .cqe = entries}};
  completions->sent.reserve(entries);
  return completions;
}

int ibv_destroy_cq(ibv_cq* queue) {
  require(static_cast<CompletionQueue*>(queue)->members.empty(), "a completion queue ends before its queue pair");
  delete static_cast<CompletionQueue*>(queue);
  return 0;
}

ibv_qp* ibv_create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  require(shape->qp_type == IBV_QPT_RC && shape->sq_sig_all && shape->send_cq == shape->recv_cq &&
              shape->cap.max_recv_wr <= kDeepestQueue,
          "a kind of queue pair that the mock lacks");
  if (word("no_queue_pairs")) return refuse<ibv_qp>(EAGAIN);
  const int file = sharedFile();
  const std::lock_guard lock(library.mutex);
  const uint32_t number = ++library.lastNumber;
  Inbox* const inbox = ftruncate(file, (number + 1) * sizeof(Inbox)) == 0 ? mapInbox(file, number) : nullptr;
  if (!inbox) return nullptr;
  inbox->depth = shape->cap.max_recv_wr;
  auto* const pair = new QueuePair{
      {.context = domain->context, .pd = domain, .send_cq = shape->send_cq, .qp_num = number}, shape->cap, inbox};
  static_cast<CompletionQueue*>(shape->send_cq)->members.push_back(pair);
  ++mockVerbs.queuePairs;
  return pair;
}

int ibv_modify_qp(ibv_qp* queuePair, ibv_qp_attr* wanted, int fields) {
  auto& pair = *static_cast<QueuePair*>(queuePair);
  require(wanted->qp_state == pair.state + 1, "a state out of order");
  require(!(fields & IBV_QP_ACCESS_FLAGS) || wanted->qp_access_flags == 0, "a queue pair with remote access");
  if (wanted->qp_state == IBV_QPS_INIT) mockVerbs.pkeyIndex = wanted->pkey_index;
  if (wanted->qp_state == IBV_QPS_RTR) {
    if (word("no_path")) return ETIMEDOUT;
    const ibv_ah_attr& path = wanted->ah_attr;
    require(path.is_global, "a path with no GID");
    uint32_t place = 0;
    std::memcpy(&place, path.grh.dgid.raw + 12, sizeof place);
    const std::string name = "/proc/" + std::to_string(place >> 3) + "/fd/" + std::to_string(path.dlid);
    if (const int file = open(name.c_str(), O_RDWR | O_CLOEXEC); file >= 0) {
      pair.peer = mapInbox(file, wanted->dest_qp_num);
      close(file);
    }
    pair.peerDevice = static_cast<int>(place & 7);
    pair.toItself = std::cmp_equal(place >> 3, getpid()) && wanted->dest_qp_num == pair.qp_num;
    pair.inbox->state = Inbox::kReady;
    mockVerbs.gidIndex = path.grh.sgid_index;
    mockVerbs.trafficClass = path.grh.traffic_class;
    mockVerbs.serviceLevel = path.sl;
  }
  if (wanted->qp_state == IBV_QPS_RTS) {
    mockVerbs.ackTimeout = wanted->timeout;
    mockVerbs.retries = wanted->retry_cnt;
  }
  pair.state = wanted->qp_state;
  return 0;
}

int ibv_destroy_qp(ibv_qp* queuePair) {
  auto* const pair = static_cast<QueuePair*>(queuePair);
  auto& completions = *static_cast<CompletionQueue*>(pair->send_cq);
  std::erase(completions.members, pair);
  std::erase_if(completions.sent, [&](const auto& each) { return each.first == pair; });
  for (; !pair->receives.empty(); pair->receives.pop()) mockVerbs.postedBytes -= pair->receives[0].buffer.length;
  pair->inbox->state = Inbox::kGone;
  madvise(pair->inbox->messages, sizeof pair->inbox->messages, MADV_REMOVE);
  for (Inbox* const inbox : {pair->inbox, pair->peer}) {
    if (inbox) munmap(inbox, sizeof(Inbox));
  }
  delete pair;
  --mockVerbs.queuePairs;
  return 0;
}

}  // extern "C"
