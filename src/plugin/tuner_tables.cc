// The tuner tables that have a cost table, ABI 3 to 6. An error from one would fail the communicator or the collective.
#include <new>

#include "nccl/variables.h"
#include "plugin/collnet/tuner.h"

namespace hushring::plugin {
namespace {

using nccl::Result;

// Out of memory this does fail, since a rank without a tuner would not decide as the others do.
Result init(size_t ranks, size_t nodes, void** context) {
  *context = new (std::nothrow) CollNetTuner(ranks, nodes, nccl::hearWanted() && nccl::collNetEnabled());
  return *context ? Result::kSuccess : Result::kSystemError;
}

// Despite its type, `costs` is one flat array.
Result getCollInfo(void* context, int function, size_t bytes, float** costs, int algorithms, int protocols) {
  if (context && costs && function == nccl::kAllreduce && algorithms > 0 && protocols == nccl::kProtocols) {
    static_cast<CollNetTuner*>(context)->adjustCosts(
        bytes, {reinterpret_cast<CollNetTuner::Row*>(costs), static_cast<size_t>(algorithms)});
  }
  return Result::kSuccess;
}

Result finalize(void* context) {
  delete static_cast<CollNetTuner*>(context);
  return Result::kSuccess;
}

// An `auto...` stands for trailing arguments that we do not read.
template <int kVersion>
constexpr nccl::TunerTable<kVersion> makeTable() {
  nccl::TunerTable<kVersion> table{
      .name = nccl::kNetworkName,
      .getCollInfo = [](void* context, int function, size_t bytes, int, float** costs, int algorithms, int protocols,
                        auto...) { return getCollInfo(context, function, bytes, costs, algorithms, protocols); },
      .finalize = finalize,
  };
  if constexpr (kVersion >= 5) {
    table.init = [](void** context, uint64_t, size_t ranks, size_t nodes, auto...) {
      return init(ranks, nodes, context);
    };
  } else {
    table.init = [](size_t ranks, size_t nodes, nccl::Logger, void** context) { return init(ranks, nodes, context); };
  }
  return table;
}

}  // namespace
}  // namespace hushring::plugin

#pragma GCC visibility push(default)
extern "C" {
constinit auto ncclTunerPlugin_v3 = hushring::plugin::makeTable<3>();
constinit auto ncclTunerPlugin_v4 = hushring::plugin::makeTable<4>();
constinit auto ncclTunerPlugin_v5 = hushring::plugin::makeTable<5>();
constinit auto ncclTunerPlugin_v6 = hushring::plugin::makeTable<6>();
}
#pragma GCC visibility pop
