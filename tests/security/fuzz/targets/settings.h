// The environment, given as one of NCCL's configuration files: our settings, the launchers' variables, and the lists
// of NCCL and UCX. Lines in lower case are the files of /sys and /proc that say what the machine has.
#pragma once

#include <filesystem>

#include "base/machine.h"
#include "coll/bootstrap/launcher.h"
#include "nccl/variables.h"
#include "net/transport/discovery.h"
#include "net/transport/nccl_configuration.h"
#include "net/transport/transport.h"
#include "security/fuzz/files.h"

namespace hushring::fuzz::environment {

// A tree for discovery, whose files are links to files in memory.
class Machine {
 public:
  Machine() {
    const std::string port = "/sys/class/infiniband/mlx5_0/ports/1/", nic = "/sys/class/net/eth0/";
    for (const std::string& path :
         {port + "state", port + "rate", port + "link_layer", port + "../../sys_image_guid", nic + "speed",
          nic + "address", port + "../../device/infiniband_verbs/uverbs0", std::string("/dev/infiniband/uverbs0"),
          std::string("/sys/devices/system/node/node1/cpulist"), std::string("/sys/devices/system/node/online"),
          std::string("/numa_node"), std::string("/proc/self/cgroup"), std::string("/sys/fs/cgroup/job/cpu.max")}) {
      const auto link = std::filesystem::path(root + path).lexically_normal();
      std::filesystem::create_directories(link.parent_path());
      std::filesystem::create_symlink(files_[link.filename()].path(), link);
    }
  }
  ~Machine() {
    std::error_code ignored;
    std::filesystem::remove_all(root, ignored);
  }

  void check(const Environment& environment) const {
    for (const auto& [name, file] : files_) file.fill(asBytes(environment(name.c_str())));
    const std::vector<Interface> ports =
        chosenRdmaPorts({root, std::string(environment("NCCL_IB_HCA")), std::string(environment("UCX_NET_DEVICES")),
                         std::string(environment("UCX_TLS"))});
    require(ports.size() <= 1, "no list makes up a port");
    Interface nic{"eth0"};
    describeInterface(nic, root);
    const NumaScope near(NumaNode::ofDevice(root, root));
    const unsigned cores = CoreLimits{8, 4, cgroupQuota(root)}.usable();
    require(cores >= 1 && cores <= 4, "a rank has a core, and none that it may not use");
  }

  const std::string root = std::filesystem::temp_directory_path() / concat("hushring-fuzz-", getpid());

 private:
  std::map<std::string, MemoryFile> files_;
};

inline void checkSettings(const Settings& parsed) {
  require(parsed.timeout >= Milliseconds(100) && parsed.timeout.count() <= UINT32_MAX, "a time-out fits a hello");
  require(parsed.rekeyBytes >= kMinRekeyBytes && parsed.rekeyBytes <= kMaxRekeyBytes, "keys change in time");
  require(parsed.poolBytes >= 1 << 20 && parsed.poolBytes <= uint64_t{2} << 30, "the pool is within its limits");
  require(parsed.threads <= kMaxThreads && parsed.sockets <= kMaxSockets && parsed.leaders <= kMaxLeaders &&
              parsed.aggregators.size() <= kMaxAggregators,
          "counts are within their limits");
  require(parsed.ports.first <= parsed.ports.last && !parsed.ports.first == !parsed.ports.last, "ports are a range");
  require(parsed.transport != TransportChoice::kPlugin || !parsed.transportLibrary.empty(), "a plugin has a name");
  for (const std::string& server : parsed.aggregators) require(!!parseHostAndPort(server), "a server is an address");
}

inline void checkInterfaces(const Environment& environment) {
  const std::vector<Interface> all = {{"lo", {false, {127, 0, 0, 1}}},
                                      {"eth0", {true, {0xfe, 0x80}}},
                                      {"eth0", {false, {192, 0, 2, 1}}},
                                      {"ib0", {true, {0xfd}}},
                                      {"veth1", {true, {0xfe, 0x80}}}};
  const auto chosen = chooseInterfaces(all, environment("NCCL_SOCKET_IFNAME"), environment("NCCL_SOCKET_FAMILY"),
                                       environment("NCCL_COMM_ID"));
  require(!chosen.empty(), "there is an interface or an error");
  for (const Interface& each : chosen) {
    require(std::ranges::count(chosen, each.name, &Interface::name) == 1, "an interface is chosen once");
  }
}

inline bool run(Input& input) {
  const std::map<std::string, std::string> variables = parseNcclConfiguration(asText(input.rest()));
  const Environment environment = [&](const char* name) {
    const auto found = variables.find(name);
    return found == variables.end() ? std::string_view() : trim(found->second);
  };
  accepts([&] { launcherPlacement(environment); });
  accepts([&] { require(launcherRendezvous(environment).port != 0, "a rendezvous has a port"); });
  accepts([&] { checkInterfaces(environment); });
  const std::string protocols = nccl::withoutImpliedLl128(environment("NCCL_PROTO"));
  require(nccl::withoutImpliedLl128(protocols) == protocols, "no list is left that implies LL128");
  static const Machine machine;
  if (variables.contains("state")) machine.check(environment);
  return accepts([&] { checkSettings(Settings::parse({variables.begin(), variables.end()})); });
}

inline std::vector<Buffer> seeds() {
  std::vector<Buffer> all;
  for (const char* text :
       {"HUSHRING_ENGINE= Host\nHUSHRING_CIPHER=aes256-gcm\nHUSHRING_TRANSPORT=plugin:x\nHUSHRING_ALGO=ml-rs\n"
        "HUSHRING_PORTS=40000-40999\nHUSHRING_TIMEOUT=1.5s\nHUSHRING_REKEY_BYTES=64KiB\nHUSHRING_POOL_BYTES=2G\n",
        "HUSHRING_ALLREDUCE=hear\nHUSHRING_VERIFY=off\nHUSHRING_AGGREGATOR=a:1,[::1]:2\nHUSHRING_INNER_COLLNET=\n"
        "HUSHRING_THREADS=auto\nHUSHRING_SOCKETS=8\nHUSHRING_COLLNET_LEADERS=2\nHUSHRING_RENDEZVOUS=b:3\n",
        "# paths\nHUSHRING_KEY_FILE=k\nHUSHRING_KEY=k\nHUSHRING_PROFILE=p\nHUSHRING_HOSTID=h\n"
        "HUSHRING_STATS_FILE=%h\nHUSHRING_AGGREGATOR_KEY_FILE=a\nHUSHRING_UNKNOWN=1\n",
        "RANK=1\nWORLD_SIZE=2\nMASTER_ADDR=node7\nMASTER_PORT=29500\nNCCL_PROTO=LL;allreduce:^Simple\n"
        "NCCL_SOCKET_IFNAME=^=lo,ib0:1\nNCCL_SOCKET_FAMILY=AF_INET6\n",
        "SLURM_PROCID=0\nSLURM_NTASKS=4\nSLURM_STEP_NODELIST=gpu[07-09,12]b,login\nSLURM_JOB_NODELIST=n[1]\n",
        "OMPI_COMM_WORLD_RANK=0\nOMPI_COMM_WORLD_SIZE=2\nOMPI_COMM_WORLD_LOCAL_SIZE=2\n",
        "state=4: ACTIVE\nrate=400 Gb/sec\nlink_layer=InfiniBand\nsys_image_guid=0c42:a103\nspeed=100\n"
        "address=02:42\nnuma_node=1\nonline=0-1\ncpulist=0-55,112\ncgroup=0::/job/step\ncpu.max=150000 100000\n"
        "NCCL_IB_HCA==mlx5_0:1\nUCX_NET_DEVICES=^eth0\nUCX_TLS=rc,sm\n"}) {
    all.push_back(Seed().raw(text));
  }
  return all;
}

}  // namespace hushring::fuzz::environment
