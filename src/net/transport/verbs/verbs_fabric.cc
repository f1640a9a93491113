#include "net/transport/verbs/verbs_fabric.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"
#include "net/transport/discovery.h"
#include "net/transport/verbs/verbs_queue_pairs.h"

namespace hushring::verbs {
namespace {

class VerbsFabric final : public Fabric {
 public:
  VerbsFabric(const std::string& file, std::string_view hcaList, const Options& options, const std::string& root)
      : library_(file) {
    int count = 0;
    const std::unique_ptr<ibv_device*, void (*)(ibv_device**)> devices(library_.ibv_get_device_list(&count),
                                                                       library_.ibv_free_device_list);
    for (int i = 0; devices && i < count; ++i) addPortsOf(devices.get()[i], hcaList, options, root);
    if (ports_.empty()) throw Error(Error::kUsage, whyNone(hcaList));
    if (!obstacles_.empty()) logWarning("leaving out an RDMA port: ", obstacles_);
    std::ranges::sort(ports_, {}, [](const auto& port) { return std::tie(port->nic().pciPath, port->nic().name); });
  }

  const std::vector<std::unique_ptr<Port>>& ports() const { return ports_; }

  bool takesDeviceMemory(size_t) const override { return true; }

  std::unique_ptr<QueuePairs> openQueuePairs(std::span<const size_t> nics, bool sending) override {
    std::vector<Port*> chosen;
    for (const size_t nic : nics) chosen.push_back(ports_.at(nic).get());
    return verbs::openQueuePairs(chosen, static_cast<uint8_t>(nics[0]), sending);
  }

 private:
  static void append(std::string& list, std::string_view item, std::string_view separator) {
    list += concat(list.empty() ? "" : separator, item);
  }

  void addPortsOf(ibv_device* device, std::string_view hcaList, const Options& options, const std::string& root) {
    if (device->transport_type != IBV_TRANSPORT_IB) return;  // iWARP and EFA have no such queue pairs
    const Owned<ibv_context>::deleter_type close{library_.ibv_close_device};
    ibv_context* const opened = library_.ibv_open_device(device);
    const int cause = errno;
    const std::shared_ptr<ibv_context> context = Owned<ibv_context>(opened, close);
    ibv_device_attr facts{.phys_port_cnt = 1};
    if (context) library_.ibv_query_device(opened, &facts);
    for (int number = 1; number <= facts.phys_port_cnt; ++number) {
      const Interface nic = describeRdmaPort(device->ibdev_path, device->name, number, root);
      if (!matchesHcaList(nic, hcaList)) {
        unlisted_ = true;
      } else if (!context) {
        append(obstacles_, concat(device->name, " cannot be opened: ", describeErrno(cause)), "; ");
      } else if (Port::query(library_, opened, number).state != IBV_PORT_ACTIVE) {
        append(down_, nic.name, ", ");
      } else {
        try {
          ports_.push_back(std::make_unique<Port>(library_, context, nic, options));
        } catch (const Error& error) {
          append(obstacles_, error.what(), "; ");
        }
      }
    }
  }

  std::string whyNone(std::string_view hcaList) const {
    if (!obstacles_.empty()) return obstacles_;
    if (!down_.empty()) return concat("no RDMA port is active (", down_, ')');
    if (unlisted_) return concat("NCCL_IB_HCA=\"", printable(hcaList), "\" leaves none of this machine's RDMA ports");
    return "libibverbs finds no InfiniBand or RoCE device; it needs the NIC's provider (ibverbs-providers), and a "
           "container needs /dev/infiniband";
  }

  const Library library_;
  std::vector<std::unique_ptr<Port>> ports_;
  // What became of the other ports.
  std::string obstacles_, down_;
  bool unlisted_ = false;
};

}  // namespace

Opened openFabric(const std::string& library, std::string_view hcaList, const Options& options,
                  const std::string& root) {
  auto fabric = std::make_unique<VerbsFabric>(library, hcaList, options, root);
  Opened opened;
  for (const auto& port : fabric->ports()) opened.nics.push_back(port->nic());
  const Port& first = *fabric->ports()[0];
  opened.description = concat(first.address().ethernet ? concat("RoCE, GID ", first.gidIndex(), ", ") : "InfiniBand, ",
                              first.address().text());
  opened.fabric = std::move(fabric);
  return opened;
}

}  // namespace hushring::verbs
