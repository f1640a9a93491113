#include "net/transport/discovery.h"

#include <set>

#include "harness/native/helpers.h"
#include "net/transport/transport.h"
#include "plugin/devices.h"

namespace hushring::testing {
namespace {

namespace fs = std::filesystem;

// A made-up /sys and /dev, with the kernel's links.
struct Tree {
  explicit Tree(bool twoNodes) {
    folder.write("sys/devices/system/node/online", twoNodes ? "0-1\n" : "0\n");
    folder.write("sys/devices/system/node/node0/cpulist", "0-55,112-167\n");
    folder.write("sys/devices/system/node/node1/cpulist", "56-111,168-223\n");
  }

  void link(const std::string& name, const std::string& target) const {
    const fs::path place = root + '/' + name;
    fs::create_directories(place.parent_path());
    fs::create_directory_symlink(fs::path(root + '/' + target).lexically_relative(place.parent_path()), place);
  }

  std::string pci(const std::string& address, int node) const {
    const std::string device = concat("sys/devices/pci0000:", address.substr(0, 2), "/0000:", address);
    folder.write(device + "/numa_node", concat(node, '\n'));
    return device;
  }

  struct Port {
    const char *rate, *layer = "InfiniBand", *state = "4: ACTIVE";
  };
  void rdma(const std::string& name, const std::string& device, int card, std::vector<Port> ports, bool given = true) {
    const std::string own = concat(device, "/infiniband/", name), verbs = concat("uverbs", verbsFiles++);
    folder.write(own + "/sys_image_guid", concat("a088:c203:0000:00", 10 + card, '\n'));
    for (size_t i = 0; i < ports.size(); ++i) {
      folder.write(concat(own, "/ports/", i + 1, "/rate"), ports[i].rate);
      folder.write(concat(own, "/ports/", i + 1, "/link_layer"), ports[i].layer);
      folder.write(concat(own, "/ports/", i + 1, "/state"), ports[i].state);
    }
    folder.write(concat(device, "/infiniband_verbs/", verbs, "/ibdev"), name);
    link("sys/class/infiniband_verbs/" + verbs, concat(device, "/infiniband_verbs/", verbs));
    if (given) folder.write("dev/infiniband/" + verbs, "");
    if (!device.ends_with("virtual")) link(own + "/device", device);
    link("sys/class/infiniband/" + name, own);
  }

  Interface net(const std::string& name, const std::string& device, const char* speed) const {
    const std::string own = concat(device.empty() ? "sys/devices/virtual" : device, "/net/", name);
    folder.write(own + "/speed", speed);
    folder.write(own + "/address", concat("02:42:ac:11:00:0", name.back(), '\n'));
    if (!device.empty()) link(own + "/device", device);
    link("sys/class/net/" + name, own);
    Interface interface{name, {.ip = {127, 0, 0, 1}}};
    describeInterface(interface, root);
    return interface;
  }

  std::string chosen(const std::string& hcas, const std::string& devices = "", const std::string& transports = "") {
    std::string names;
    for (const Interface& port : chosenRdmaPorts({root, hcas, devices, transports})) names += port.name.substr(5) + ' ';
    return names;
  }

  Folder folder;
  const std::string root = fs::canonical(folder.path());
  int verbsFiles = 0;
};

// Eight cards for the GPUs, and two with two ports each for storage, of which one port is down.
struct Dgx : ::testing::Test, Tree {
  Dgx() : Tree(true) {
    const std::pair<int, const char*> fast[] = {{0, "18"}, {3, "40"}, {4, "4f"},  {5, "5e"},
                                                {6, "9a"}, {9, "c0"}, {10, "ce"}, {11, "dc"}};
    for (const auto& [number, bus] : fast) {
      rdma(concat("mlx5_", number), pci(concat(bus, ":00.0"), number > 5), number, {{"400 Gb/sec (4X NDR)\n"}});
    }
    rdma("mlx5_1", pci("29:00.0", 0), 1, {{"100 Gb/sec (2X HDR)", "Ethernet"}});
    rdma("mlx5_2", pci("29:00.1", 0), 1, {{"100 Gb/sec (2X HDR)", "Ethernet"}});
    rdma("mlx5_7", pci("aa:00.0", 1), 7, {{"100 Gb/sec (2X HDR)", "Ethernet"}});
    rdma("mlx5_8", pci("aa:00.1", 1), 7, {{"2.5 Gb/sec (1X SDR)", "Ethernet", "1: DOWN"}});
  }
};

TEST_F(Dgx, GivesNcclADeviceForEachPortWithItsOwnFacts) {
  const std::vector<Interface> ports = rdmaPorts(root);
  ASSERT_EQ(ports.size(), 11U);
  EXPECT_EQ(ports[0].numa.cores, "0-55,112-167");
  EXPECT_EQ(ports[10].numa.number, 1);

  const std::vector<plugin::Device> devices = plugin::devicesFor(ports, 8);
  ASSERT_EQ(devices.size(), 11U);
  EXPECT_EQ(devices[10].name, "hushring-mlx5_11:1");
  EXPECT_EQ(devices[10].pciPath, root + "/sys/devices/pci0000:dc/0000:dc:00.0");
  EXPECT_EQ(std::tuple(devices[10].megabits, devices[10].guid, devices[10].port),
            std::tuple(400'000U, 0xa088'c203'0000'0021U, 1));
  EXPECT_EQ(std::tuple(devices[1].guid, devices[1].port, devices[2].port), std::tuple(devices[2].guid, 1, 2));
}

TEST(Discovery, ARateThatFitsNoIntegerIsUnknown) {
  Tree tree(false);
  tree.rdma("mlx5_0", tree.pci("18:00.0", 0), 0, {{"-1 Gb/sec"}, {"99999999 Gb/sec"}});
  const std::vector<Interface> ports = rdmaPorts(tree.root);
  EXPECT_EQ(std::pair(ports.at(0).megabits, ports.at(1).megabits), std::pair(0U, 0U));
}

TEST_F(Dgx, SplitsFewPortsBetweenLeaders) {
  const std::vector<plugin::Device> devices = plugin::devicesFor(chosenRdmaPorts({root, "=mlx5_0,mlx5_6"}), 8);
  std::set<std::pair<uint64_t, int>> budgets;
  for (size_t i = 0; i < devices.size(); ++i) {
    EXPECT_EQ(std::pair(devices[i].interface, devices[i].megabits), std::pair(i % 2, 100'000U));
    budgets.emplace(devices[i].guid, devices[i].port);
  }
  EXPECT_EQ(budgets.size(), 8U);
}

TEST_F(Dgx, HonoursTheVariables) {
  EXPECT_EQ(chosen(""), "0:1 1:1 2:1 3:1 4:1 5:1 6:1 7:1 9:1 10:1 11:1 ");
  EXPECT_EQ(chosen("mlx5_1"), "1:1 10:1 11:1 ");
  EXPECT_EQ(chosen("=mlx5_1, mlx5_4:1,mlx5_5:2,mlx5_6::3"), "1:1 4:1 6:1 ");
  EXPECT_EQ(chosen("^=mlx5_1,mlx5_2,mlx5_7"), "0:1 3:1 4:1 5:1 6:1 9:1 10:1 11:1 ");
  EXPECT_EQ(chosen("mlx5_1", "all"), "1:1 10:1 11:1 ");
  EXPECT_EQ(chosen("", "mlx5_1:1,mlx5_9,mlx5_3:2"), "1:1 9:1 ");
  EXPECT_EQ(chosen("mlx5_1", "^mlx5_10:1"), "1:1 11:1 ");
  EXPECT_EQ(chosen("", "eth0"), "");
  for (const char* with : {"all", "rc_x,cuda_copy", "^cuda", "ib"}) EXPECT_EQ(chosen("mlx5_0", "", with), "0:1 ");
  for (const char* without : {"tcp", "tcp,sm,cuda", "^ib"}) EXPECT_EQ(chosen("mlx5_0", "", without), "");

  CapturedLog log;
  EXPECT_EQ(chosen("mlx4"), "");
  EXPECT_THAT(log.take(), HasSubstr("NCCL_IB_HCA=\"mlx4\" leaves none"));
}

TEST_F(Dgx, StripesOverTheFastPortsOnly) {
  EXPECT_EQ(railsAmong(rdmaPorts(root), true), (std::vector<size_t>{0, 3, 4, 5, 6, 8, 9, 10}));
}

TEST_F(Dgx, FallsBackToTcpOnlyIfTheChoiceIsOurs) {
  const Interface management = net("eno3", pci("0b:00.0", 0), "10000");
  Settings settings{.transportLibrary = "/nowhere/library.so"};
  CapturedLog log;
  const Transport automatic = Transport::choose(settings, {management}, {root});
  EXPECT_EQ(std::tuple(automatic.accepted, automatic.nics.at(0).name), std::tuple(kTcp, "eno3"));
  EXPECT_THAT(log.take(), HasSubstr("using TCP although this machine has RDMA ports"));

  Transport::choose(settings, {{"lo"}}, {root});
  EXPECT_EQ(log.take(), "");
  settings.transport = TransportChoice::kUcx;
  EXPECT_THAT(errorOf([&] { Transport::choose(settings, {management}, {root}); }), HasSubstr("asks for UCX, but"));
  settings.transport = TransportChoice::kTcp;
  EXPECT_EQ(Transport::choose(settings, {management}, {root}).accepted, kTcp);
  EXPECT_THAT(log.take(), HasSubstr("although this machine has RDMA ports: HUSHRING_TRANSPORT is tcp"));
}

TEST_F(Dgx, AnExplicitUcxOutranksVariablesThatWereMeantForMpiAndNeedsMemoryToLock) {
  const Settings settings{.transport = TransportChoice::kUcx};
  CapturedLog log;
  const Transport::Machine machine{root, "mlx5_0", "eth0", "tcp", {}, false, settings.poolBytes + (1 << 20)};
  EXPECT_THAT(errorOf([&] { Transport::choose(settings, {{"eth0"}}, machine); }), HasSubstr("ulimit -l"));
  EXPECT_THAT(log.take(), HasSubstr("ignoring UCX_TLS=\"tcp\" and UCX_NET_DEVICES=\"eth0\""));
}

TEST(Discovery, FindsASoftwareDevice) {
  Tree tree(false);
  tree.rdma("rxe0", "sys/devices/virtual", 0, {{"10 Gb/sec", "Ethernet"}});
  EXPECT_EQ(rdmaPorts(tree.root).at(0).name, "rxe0:1");
}

TEST(DeviceStaging, SuitsNicsBehindItsGpusSwitch) {
  const std::string root = "/sys/devices/pci0000:15/", gpusSwitch = root + "0000:15:01.0/0000:16:00.0/";
  const DeviceStaging staging{.pciPath = gpusSwitch + "0000:17:00.0/0000:18:00.0"};
  EXPECT_TRUE(staging.suits({.pciPath = gpusSwitch + "0000:17:01.0/0000:19:00.0"}));
  EXPECT_FALSE(staging.suits({.pciPath = root + "0000:15:02.0/0000:1a:00.0"}));
  EXPECT_FALSE(staging.suits({.pciPath = "/sys/devices/pci0000:97/0000:97:01.0/0000:98:00.0"}));
  EXPECT_TRUE(staging.suits({}));
}

TEST(Discovery, OnACloudVm) {
  Tree tree(false);
  tree.rdma("rdmap0s6", tree.pci("00:06.0", 0), 0, {{"100 Gb/sec (4X EDR)", "Unspecified"}});
  const std::vector<Interface> nics = {tree.net("eth0", tree.pci("00:04.0", 0) + "/virtio1", "-1"),
                                       tree.net("eth1", tree.pci("00:05.0", -1), "-1"), tree.net("cni0", "", "10000")};
  EXPECT_EQ(nics[0].pciPath, tree.root + "/sys/devices/pci0000:00/0000:00:04.0");
  EXPECT_EQ(std::tuple(nics[0].megabits, nics[0].numa.number, nics[1].guid), std::tuple(0U, -1, 0x0242'ac11'0001U));
  EXPECT_EQ(plugin::devicesFor(nics, 1).at(1).megabits, plugin::kAssumedMegabits);
  EXPECT_EQ(railsAmong(nics, false), (std::vector<size_t>{0, 1}));

  const Transport transport = Transport::choose({}, nics, {tree.root});
  EXPECT_EQ(std::tuple(transport.accepted, transport.reason), std::tuple(kTcp, "there is no RDMA port to use"));
}

TEST(Discovery, RailsBesideThePrimary) {
  const auto nic = [](const char* name, uint8_t subnet, unsigned megabits, const char* pci) {
    return Interface{name, {.ip = {10, 0, subnet, 1}}, subnet, megabits, pci};
  };
  const Interface slow = nic("eno1", 1, 1000, "pci"), first = nic("ib0", 2, 100'000, "pci"),
                  second = nic("ib1", 3, 100'000, "pci"), bond = nic("bond0", 4, 200'000, ""),
                  virtio = nic("eth0", 5, 0, "pci");
  const auto rails = [](const Interface& primary, const std::vector<Interface>& nics, bool named = false) {
    std::string names;
    for (const Interface& each : railsBeside(primary, nics, named)) names += each.name + ' ';
    return names;
  };
  EXPECT_EQ(rails(second, {slow, first, second, bond}), "ib1 ib0 ");
  EXPECT_EQ(rails(slow, {first, second}), "ib0 ib1 ");
  EXPECT_EQ(rails(slow, {first}), "ib0 ib0 ");
  EXPECT_EQ(rails(bond, {slow, bond}), "bond0 ");
  EXPECT_EQ(rails(virtio, {slow, virtio}), "eth0 ");
  EXPECT_EQ(rails(slow, {slow, bond}), "eno1 ");
  EXPECT_EQ(rails(slow, {slow, bond}, true), "bond0 bond0 ");
}

TEST(Discovery, InAContainer) {
  Tree tree(true);
  const std::vector<Interface> nics = {tree.net("eth0", "", "10000"), tree.net("net1", "", "10000")};
  EXPECT_EQ(std::tuple(nics[0].pciPath, nics[0].megabits, nics[0].numa.number), std::tuple("", 10'000U, -1));
  EXPECT_EQ(railsAmong(nics, false), std::vector<size_t>{0});
  EXPECT_EQ(railsAmong(nics, true), (std::vector<size_t>{0, 1}));
  EXPECT_EQ(tree.chosen(""), "");

  tree.rdma("mlx5_0", tree.pci("18:00.0", 0), 0, {{"400"}}, false);
  EXPECT_EQ(Transport::choose({}, nics, {tree.root}).nics.at(0).name, "eth0");
  tree.rdma("mlx4_1", tree.pci("40:00.0", 0), 1, {{"56"}, {"56"}});
  EXPECT_EQ(tree.chosen(""), "1:1 1:2 ");
}

}  // namespace
}  // namespace hushring::testing
