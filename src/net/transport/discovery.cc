#include "net/transport/discovery.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "base/file.h"
#include "base/settings.h"
#include "base/text.h"

namespace hushring {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& file) { return readSystemFile(file).value_or(""); }

std::vector<fs::path> entries(const fs::path& folder) {
  std::error_code absent;
  std::vector<fs::path> found(fs::directory_iterator(folder, absent), {});
  std::ranges::sort(found);
  return found;
}

// Parses the number in "400 Gb/sec (4X NDR)" or "4: ACTIVE". Zero if there is none, or if 1000 times it might overflow.
double leadingNumber(std::string_view text) {
  double number = 0;
  std::from_chars(text.begin(), text.end(), number, std::chars_format::fixed);
  return number >= 0 && number <= 1e6 ? number : 0;
}

// A guid or a MAC address. Zero for anything else, such as the 20 bytes of IP over InfiniBand.
uint64_t hexWithColons(std::string text) {
  std::erase(text, ':');
  uint64_t number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, 16);
  return number;
}

// Finds the NIC's PCI device by walking up sysfs: a virtio NIC is a child of it, and Hyper-V's NIC has none.
void locate(Interface& nic, const fs::path& device, const std::string& root) {
  std::error_code absent;
  fs::path path = fs::canonical(device, absent);
  while (path.has_filename() && !isPciAddress(path.filename().native())) path = path.parent_path();
  if (!path.has_filename()) return;
  nic.pciPath = path;
  nic.numa = NumaNode::ofDevice(path, root);
}

// A container sees all of the host's devices in sysfs, and has files in /dev for those that it was given. A software
// device has no parent to look under, so this goes by the class of those files.
bool canOpen(const fs::path& device, const std::string& root) {
  return std::ranges::any_of(entries(root + "/sys/class/infiniband_verbs"), [&](const fs::path& verbs) {
    return contents(verbs / "ibdev") == device.filename() &&
           access(concat(root, "/dev/infiniband/", verbs.filename().string()).c_str(), R_OK | W_OK) == 0;
  });
}

// Amazon's EFA is listed among the RDMA devices too, with neither link layer.
bool isInfiniBandOrRoce(const fs::path& port) {
  const std::string layer = contents(port / "link_layer");
  return layer == "InfiniBand" || layer == "Ethernet";
}

}  // namespace

bool isPciAddress(std::string_view name) {
  return name.size() >= 12 && name.end()[-2] == '.' && name.end()[-5] == ':' && name.end()[-8] == ':';
}

void describeInterface(Interface& interface, const std::string& root) {
  const fs::path folder = concat(root, "/sys/class/net/", interface.name);
  interface.megabits = parseCount(contents(folder / "speed")).value_or(0);
  interface.guid = hexWithColons(contents(folder / "address"));
  locate(interface, folder / "device", root);
}

Interface describeRdmaPort(const std::string& folder, std::string_view device, int port, const std::string& root) {
  Interface found{.name = concat(device, ':', port), .port = port};
  found.megabits = static_cast<unsigned>(1000 * leadingNumber(contents(concat(folder, "/ports/", port, "/rate"))));
  found.guid = hexWithColons(contents(folder + "/sys_image_guid"));
  locate(found, folder + "/device", root);
  return found;
}

bool hasRdmaPorts(const std::string& root) {
  return std::ranges::any_of(entries(root + "/sys/class/infiniband"), [](const fs::path& device) {
    return std::ranges::any_of(entries(device / "ports"), isInfiniBandOrRoce);
  });
}

std::vector<Interface> rdmaPorts(const std::string& root) {
  constexpr double kActive = 4;
  std::vector<Interface> ports;
  for (const fs::path& device : entries(root + "/sys/class/infiniband")) {
    if (!canOpen(device, root)) continue;
    for (const fs::path& port : entries(device / "ports")) {
      if (leadingNumber(contents(port / "state")) != kActive || !isInfiniBandOrRoce(port)) continue;
      const auto number = static_cast<int>(leadingNumber(port.filename().string()));
      ports.push_back(describeRdmaPort(device, device.filename().string(), number, root));
    }
  }
  std::ranges::sort(ports, {}, [](const Interface& port) { return std::tie(port.pciPath, port.name); });
  return ports;
}

bool matchesHcaList(const Interface& port, std::string_view list) {
  const bool exclude = consume(list, '^'), whole = consume(list, '=');
  const std::string_view name = std::string_view(port.name).substr(0, port.name.find(':'));
  const auto listed = [&](std::string_view item) {
    const std::string_view wanted = item.substr(0, item.find(':'));
    item.remove_prefix(std::min(wanted.size() + 1, item.size()));
    const std::optional<uint64_t> number = parseCount(item.substr(0, item.find(':')));  // a rail and a plane may follow
    return (whole ? name == wanted : name.starts_with(wanted)) && (!number || std::cmp_equal(*number, port.port));
  };
  return list.empty() || std::ranges::any_of(split(list, ','), listed) != exclude;
}

bool matchesUcxList(const Interface& nic, std::string_view list) {
  if (list.empty() || list == "all") return true;
  const bool exclude = consume(list, '^');
  const auto listed = [&](std::string_view item) {
    return item == nic.name || nic.name.starts_with(concat(item, ':'));
  };
  return std::ranges::any_of(split(list, ','), listed) != exclude;
}

std::vector<size_t> railsAmong(const std::vector<Interface>& nics, bool named) {
  const auto counts = [&](const Interface& nic) { return named || !nic.pciPath.empty(); };
  unsigned fastest = 0;
  for (const Interface& nic : nics) fastest = std::max(fastest, counts(nic) ? nic.megabits : 0);
  std::vector<size_t> rails;
  for (size_t i = 0; i < nics.size() && rails.size() < kMaxSockets; ++i) {
    if (counts(nics[i]) && nics[i].megabits == fastest) rails.push_back(i);
  }
  if (rails.empty()) rails.push_back(0);
  return rails;
}

std::vector<Interface> railsBeside(const Interface& primary, const std::vector<Interface>& nics, bool named) {
  std::vector<Interface> candidates = {primary};
  for (const Interface& nic : nics) {
    // A primary of unknown speed may be far faster than a NIC that tells its own.
    const bool comparable = named || (!nic.pciPath.empty() && (primary.megabits > 0 || nic.megabits == 0));
    const bool same = nic.address.sameHost(primary.address) || (!named && nic.index != 0 && nic.index == primary.index);
    if (comparable && !same) candidates.push_back(nic);
  }
  std::vector<Interface> rails;
  for (const size_t each : railsAmong(candidates, true)) rails.push_back(candidates[each]);
  if (rails.size() == 1 && !rails[0].address.sameHost(primary.address)) rails.push_back(rails[0]);
  return rails;
}

}  // namespace hushring
