#include "net/transport/verbs/port.h"

#include <arpa/inet.h>

#include <algorithm>

#include "base/error.h"
#include "base/file.h"
#include "base/log.h"
#include "net/transport/locked_memory.h"

namespace hushring::verbs {
namespace {

// Between InfiniBand subnets a port is reached by the LID that is part of its routable GID.
uint16_t routableLid(const Gid& gid) { return gid[4] << 8 | gid[5]; }
uint16_t subnetOf(const Gid& gid) { return gid[6] << 8 | gid[7]; }

int roceVersionIn(std::string_view type) { return type.ends_with("v2") ? 2 : type.ends_with("v1") ? 1 : 0; }

}  // namespace

void PortAddress::write(Writer& writer) const { writer.number<uint8_t>(ethernet).number(mtu).number(lid).bytes(gid); }

PortAddress PortAddress::read(Reader& reader) {
  PortAddress address{reader.number<uint8_t>() != 0, reader.number<uint8_t>(), reader.number<uint16_t>()};
  reader.bytes(address.gid);
  return address;
}

std::string PortAddress::text() const {
  if (!ethernet) return concat("LID ", lid);
  std::array<char, INET6_ADDRSTRLEN> text{};
  inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
  const std::string_view whole = text.data();
  return std::string(whole.substr(whole.starts_with("::ffff:") ? 7 : 0));
}

Port::Port(const Library& library, std::shared_ptr<ibv_context> device, Interface nic, const Options& options)
    : verbs(library),
      device_(std::move(device)),
      nic_(std::move(nic)),
      options_(options),
      scratch_(mapPages(2 * kTrialBytes, "buffer for verbs")) {
  const ibv_port_attr facts = query(verbs, device_.get(), nic_.port);
  gidIndex_ = chooseGid(facts);
  address_ = {facts.link_layer == IBV_LINK_LAYER_ETHERNET, static_cast<uint8_t>(facts.active_mtu), facts.lid,
              gidAt(gidIndex_)};
  if (address_.ethernet && address_.gid == Gid{}) {
    throw Error(Error::kUsage, nic_.name, " has no address at NCCL_IB_GID_INDEX=", gidIndex_);
  }
  needsGlobalRoute_ = facts.flags & IBV_QPF_GRH_REQUIRED;
  domain_ = {verbs.ibv_alloc_pd(device_.get()), {verbs.ibv_dealloc_pd}};
  if (!domain_) fail(errno, "make a protection domain");
  scratchRegion_ = registerOwn(bytesOf(scratch_));
}

ibv_port_attr Port::query(const Library& library, ibv_context* device, int number) {
  ibv_port_attr facts{};  // the call fills its older, first part
  if (library.ibv_query_port(device, number, reinterpret_cast<_compat_ibv_port_attr*>(&facts)) != 0) return {};
  return facts;
}

bool Port::active() const { return query(verbs, device_.get(), nic_.port).state == IBV_PORT_ACTIVE; }

Gid Port::gidAt(int index) const {
  ibv_gid raw{};
  Gid gid{};
  if (verbs.ibv_query_gid(device_.get(), nic_.port, index, &raw) == 0) std::ranges::copy(raw.raw, gid.begin());
  return gid;
}

int Port::chooseGid(const ibv_port_attr& facts) const {
  if (facts.link_layer != IBV_LINK_LAYER_ETHERNET) {
    const int routable = options_.routableGidIndex;
    return routable < facts.gid_tbl_len && routableLid(gidAt(routable)) != 0 ? routable : 0;
  }
  if (options_.gidIndex) return *options_.gidIndex;
  std::vector<GidEntry> table(std::clamp(facts.gid_tbl_len, 0, 256));  // a path has one byte for the index
  for (int index = 0; GidEntry& entry : table) {
    entry.gid = gidAt(index++);
    if (entry.gid == Gid{}) continue;
    const std::string file = concat(device_->device->ibdev_path, "/ports/", nic_.port, "/gid_attrs/types/", index - 1);
    entry.roceVersion = roceVersionIn(readSystemFile(file).value_or(""));
  }
  const std::optional<int> chosen = chooseRoceGid(table, options_);
  if (!chosen) throw Error(Error::kSystem, nic_.name, " has no address in this network namespace");
  return *chosen;
}

void Port::fail(int cause, std::string_view what) const {
  const uint64_t limit = cause == ENOMEM || cause == EPERM ? lockableBytes() : UINT64_MAX;
  throw Error(Error::kSystem, "verbs cannot ", what, " on ", nic_.name, ": ", describeErrno(cause),
              limit == UINT64_MAX ? "" : concat("; only ", limit, " bytes may be locked, so ", kHowToLockMore));
}

// A completion is written in strict order, so it still follows its data.
unsigned Port::access() const {
  return IBV_ACCESS_LOCAL_WRITE | (options_.relaxedOrdering ? IBV_ACCESS_RELAXED_ORDERING : 0);
}

Owned<ibv_mr> Port::registerOwn(Bytes memory) const {
  const auto address = reinterpret_cast<uintptr_t>(memory.data());
  ibv_mr* const region = verbs.ibv_reg_mr_iova2(domain_.get(), memory.data(), memory.size(), address, access());
  if (const int cause = errno; !region) fail(cause, concat("register ", memory.size(), " bytes"));
  return {region, {verbs.ibv_dereg_mr}};
}

Registered Port::share(Bytes memory) {
  const std::lock_guard lock(mutex_);
  auto known = shared_.find(memory.data());
  if (known == shared_.end()) known = shared_.emplace(memory.data(), registerOwn(memory)).first;
  return {memory, known->second->lkey};
}

std::optional<Registered> Port::share(const DeviceStaging& staging) {
  const std::lock_guard lock(mutex_);
  const Bytes memory = staging.memory;
  const auto [entry, fresh] = shared_.try_emplace(memory.data());
  if (fresh) {
    const auto address = reinterpret_cast<uintptr_t>(memory.data());
    ibv_mr* region = nullptr;
    if (staging.dmaBuf >= 0 && verbs.ibv_reg_dmabuf_mr) {
      region =
          verbs.ibv_reg_dmabuf_mr(domain_.get(), 0, memory.size(), address, staging.dmaBuf, static_cast<int>(access()));
    }
    const char* const method = region ? "by DMA-BUF" : "as peer memory";
    if (!region) region = verbs.ibv_reg_mr_iova2(domain_.get(), memory.data(), memory.size(), address, access());
    entry->second = {region, {verbs.ibv_dereg_mr}};
    if (region) {
      logInfo("staging in GPU memory, which ", nic_.name, " has registered ", method);
    } else {
      noteOfPinnedStaging(nic_.name, describeErrno());
    }
  }
  if (!entry->second) return std::nullopt;
  return Registered{memory, entry->second->lkey};
}

Owned<ibv_cq> Port::makeCompletionQueue(int entries) const {
  ibv_cq* const queue = verbs.ibv_create_cq(device_.get(), entries, nullptr, nullptr, 0);
  if (!queue) fail(errno, "make a completion queue");
  return {queue, {verbs.ibv_destroy_cq}};
}

Owned<ibv_qp> Port::makeQueuePair(ibv_cq* completions, uint32_t sends, uint32_t receives) const {
  ibv_qp_init_attr shape{.send_cq = completions,
                         .recv_cq = completions,
                         .cap = {.max_send_wr = sends, .max_recv_wr = receives, .max_send_sge = 2, .max_recv_sge = 1},
                         .qp_type = IBV_QPT_RC,
                         .sq_sig_all = 1};
  Owned<ibv_qp> queuePair(verbs.ibv_create_qp(domain_.get(), &shape), {verbs.ibv_destroy_qp});
  if (!queuePair) fail(errno, "make a queue pair");
  ibv_qp_attr initial{.qp_state = IBV_QPS_INIT,
                      .qp_access_flags = 0,
                      .pkey_index = options_.pkeyIndex,
                      .port_num = static_cast<uint8_t>(nic_.port)};
  constexpr int kFields = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  if (const int cause = verbs.ibv_modify_qp(queuePair.get(), &initial, kFields)) {
    fail(cause, concat("start a queue pair with NCCL_IB_PKEY=", options_.pkeyIndex));
  }
  return queuePair;
}

ibv_ah_attr Port::pathTo(const PortAddress& peer) const {
  const bool otherSubnet = !peer.ethernet && subnetOf(peer.gid) != subnetOf(address_.gid);
  ibv_ah_attr path{.dlid = otherSubnet && routableLid(peer.gid) != 0 ? routableLid(peer.gid) : peer.lid,
                   .sl = options_.serviceLevel,
                   .is_global = peer.ethernet || otherSubnet || needsGlobalRoute_,
                   .port_num = static_cast<uint8_t>(nic_.port)};
  if (path.is_global) {
    std::ranges::copy(peer.gid, path.grh.dgid.raw);
    path.grh.sgid_index = gidIndex_;
    path.grh.hop_limit = UINT8_MAX;
    path.grh.traffic_class = peer.ethernet ? options_.trafficClass : 0;
  }
  return path;
}

void Port::connect(ibv_qp* queuePair, uint32_t sequence, const PortAddress& peer, uint32_t peerNumber,
                   uint32_t peerSequence) const {
  if (peer.ethernet != address_.ethernet) {
    throw Error(Error::kUsage, "of ", nic_.name, " and the peer's port at ", peer.text(),
                ", one is InfiniBand and one RoCE; choose ports of one kind with NCCL_IB_HCA");
  }
  ibv_qp_attr receiving{.qp_state = IBV_QPS_RTR,
                        .path_mtu = static_cast<ibv_mtu>(std::clamp<uint8_t>(peer.mtu, IBV_MTU_256, address_.mtu)),
                        .rq_psn = peerSequence,
                        .dest_qp_num = peerNumber,
                        .ah_attr = pathTo(peer),
                        .max_dest_rd_atomic = 0,
                        .min_rnr_timer = 12};
  int cause = verbs.ibv_modify_qp(queuePair, &receiving,
                                  IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN | IBV_QP_DEST_QPN | IBV_QP_AV |
                                      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  ibv_qp_attr sending{.qp_state = IBV_QPS_RTS,
                      .sq_psn = sequence,
                      .max_rd_atomic = 0,
                      .timeout = options_.ackTimeout,
                      .retry_cnt = options_.retries,
                      .rnr_retry = 7};
  if (cause == 0) {
    cause = verbs.ibv_modify_qp(
        queuePair, &sending,
        IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY);
  }
  if (cause == 0) return;
  throw Error(Error::kRemote, "verbs cannot find a path to ", peer.text(), " on ", nic_.name, ": ",
              describeErrno(cause));
}

}  // namespace hushring::verbs
