#include <fcntl.h>

#include "base/file.h"
#include "cli/doctor/checks.h"
#include "cli/named_files.h"
#include "coll/aggregator/protocol.h"

namespace hushring::cli {
namespace {

Report examine(const DoctorOptions& options) {
  Report report;
  NodeFacts node;
  report.examine("settings", "correct or unset the variable; docs/reference/settings.md lists them", [&] {
    checkNamedFiles();
    node.settings = settings();
    node.settings->job.clear();  // two doctors need not run in one allocation
    report.add(Health::kOk, concat("Hushring " HUSHRING_VERSION ", cipher ", cipherName(settings().cipher)));
  });
  // A check with other settings than the job's would mislead.
  const auto withSettings = [&](const char* check, const char* fix, const std::function<void()>& body) {
    if (node.settings) report.examine(check, fix, body);
  };

  withSettings("key", "set HUSHRING_KEY_FILE to the same file from `hushring keygen` on every node, with mode 0600",
               [&] {
                 const JobKey& key = node.key.emplace(JobKey::fromSettings(settings()));
                 report.add(Health::kOk, concat("fingerprint ", hex(key.fingerprint()), ", from ",
                                                settings().keyInEnvironment ? "HUSHRING_KEY" : settings().keyFile));
                 node.admissionKey = aggregator::admissionKey(settings().aggregatorKeyFile);
               });
  report.examine("nccl", "give --nccl the libnccl.so.2 that the job loads",
                 [&] { checkNccl(report, node, options.nccl); });
  withSettings("plugin", "install Hushring whole, and keep any other plugin as docs/guide/networks.md says",
               [&] { checkPlugin(report); });
  withSettings("guard", "install Hushring whole", [&] { checkGuard(report, node); });
  withSettings("nvlink", "see HUSHRING_NVLINK in docs/reference/settings.md", [&] { checkNvlink(report); });
  report.examine("bypasses", "unset NCCL_PROTO, or take LL128 out of it", [&] { checkBypasses(report); });
  withSettings("network", "see NCCL_SOCKET_IFNAME, HUSHRING_TRANSPORT and HUSHRING_PORTS in docs/reference/settings.md",
               [&] { checkNetwork(report, node, node.settings.value_or(Settings())); });
  withSettings("ucx", "see docs/guide/networks.md", [&] { checkUcx(report, settings()); });
  withSettings("engine", "remove the cause, or set HUSHRING_ENGINE=auto",
               [&] { checkEngine(report, node, settings()); });
  withSettings("staging", "use NVIDIA's open kernel modules, or load nvidia_peermem; or set HUSHRING_STAGING=host",
               [&] { checkStaging(report, node); });
  withSettings("kernels", "set HUSHRING_ENGINE=host", [&] { checkKernels(report); });
  withSettings("hear", "see the reducers in docs/guide/hear.md", [&] { checkReducers(report, node, settings()); });
  if (!options.listen.empty() || !options.connect.empty()) {
    report.examine("peer",
                   "run one doctor with --listen and one with --connect; check NCCL_SOCKET_IFNAME, and that both "
                   "firewalls pass that port and HUSHRING_PORTS",
                   [&] { checkPeer(report, node, options); });
  }
  return report;
}

}  // namespace

int doctor(const DoctorOptions& options) {
  // UCX and vendors' plugins log to standard output, which is for the report alone.
  const Descriptor output(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  dup2(STDERR_FILENO, STDOUT_FILENO);
  const Report report = examine(options);
  writeAll(output, asBytes(options.json ? report.json() : report.text()), "standard output");
  return report.healthy() ? 0 : 1;
}

}  // namespace hushring::cli
