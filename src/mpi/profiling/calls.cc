// MPI's reductions, the calls that make communicators, and the library's start and end.
#include "guard/guard.h"
#include "mpi/profiling/errors.h"
#include "mpi/profiling/requests.h"

#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

namespace hushring::mpi {
namespace {

enum class Form { kAllreduce, kReduceScatter, kNonBlocking, kPersistent };

struct Arguments {
  const void* input;
  void* output;
  MPI_Count count;
  MPI_Datatype datatype;
  MPI_Op op;
  MPI_Comm comm;
};

// It looks only at what the standard requires to be the same on every rank, and at faults, which MPI then reports.
std::optional<Call> describe(const Arguments& given, Form form) {
  if (given.count <= 0 || !given.input || !given.output || given.output == MPI_IN_PLACE) return std::nullopt;
  const std::optional<Arithmetic> arithmetic = Arithmetic::of(given.datatype, given.op);
  if (!arithmetic) return std::nullopt;
  const void* const input = given.input == MPI_IN_PLACE ? given.output : given.input;
  return Call{input,
              given.output,
              static_cast<size_t>(given.count),
              *arithmetic,
              form == Form::kReduceScatter,
              deviceOf(input),
              deviceOf(given.output)};
}

// `theirs` hands the call to MPI.
template <class Theirs>
int reduce(const Arguments& given, Form form, MPI_Request* request, Theirs theirs) {
  std::shared_ptr<Team> team;
  const int code = guarded(given.comm, [&] {
    const bool blocks = form == Form::kAllreduce || form == Form::kReduceScatter;
    const std::optional<Call> call = describe(given, form);
    const auto communicator = call && (blocks || request) ? Communicator::of(given.comm) : nullptr;
    if (!call || !communicator) return;
    const int device = std::max(call->inputDevice, call->outputDevice);
    team = blocks                      ? communicator->forBlocking(device)
           : form == Form::kPersistent ? communicator->forPersistent(device)
                                       : communicator->forNonBlocking(device);
    if (!team) return;
    team->orAbort([&] {
      if (blocks) return Reduction(team, *call).run();
      *request = Request::create(communicator, team, *call, form == Form::kPersistent);
    });
  });
  return team || code != MPI_SUCCESS ? code : theirs();
}

[[gnu::constructor]] void onLoad() { hushring_guard_loaded(); }

int prepared(int code, const MPI_Comm* made) {
  if (code != MPI_SUCCESS) return code;
  return guarded(*made, [&] {
    if (const std::shared_ptr<Communicator> communicator = Communicator::of(*made)) communicator->prepare();
  });
}

}  // namespace
}  // namespace hushring::mpi

using namespace hushring::mpi;

// The guard calls this at the end of MPI_Init, when the error handler is still the one that ends the job.
extern "C" void hushring_mpi_start() { guarded(MPI_COMM_WORLD, startCommunicators); }

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names
int MPI_Finalize() {
  const int code = PMPI_Finalize();  // whose callbacks may still reduce
  endCommunicators();
  return code;
}

#define HUSHRING_BLOCKING(name, Count, form)                                                            \
  int name(const void* input, void* output, Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) { \
    return reduce({input, output, count, type, op, comm}, form, nullptr,                                \
                  [&] { return P##name(input, output, count, type, op, comm); });                       \
  }
#define HUSHRING_NON_BLOCKING(name, Count)                                                            \
  int name(const void* input, void* output, Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm, \
           MPI_Request* request) {                                                                    \
    return reduce({input, output, count, type, op, comm}, Form::kNonBlocking, request,                \
                  [&] { return P##name(input, output, count, type, op, comm, request); });            \
  }
#define HUSHRING_PERSISTENT(name, Count)                                                                             \
  int name(const void* input, void* output, Count count, MPI_Datatype type, MPI_Op op, MPI_Comm comm, MPI_Info info, \
           MPI_Request* request) {                                                                                   \
    return reduce({input, output, count, type, op, comm}, Form::kPersistent, request,                                \
                  [&] { return P##name(input, output, count, type, op, comm, info, request); });                     \
  }

HUSHRING_BLOCKING(MPI_Allreduce, int, Form::kAllreduce)
HUSHRING_BLOCKING(MPI_Reduce_scatter_block, int, Form::kReduceScatter)
HUSHRING_NON_BLOCKING(MPI_Iallreduce, int)
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
HUSHRING_PERSISTENT(MPI_Allreduce_init, int)
#elif defined(OMPI_HAVE_MPI_EXT_PCOLLREQ)
HUSHRING_PERSISTENT(MPIX_Allreduce_init, int)
#endif
// One rank may call these where another calls those above.
#if MPI_VERSION >= 4
HUSHRING_BLOCKING(MPI_Allreduce_c, MPI_Count, Form::kAllreduce)
HUSHRING_BLOCKING(MPI_Reduce_scatter_block_c, MPI_Count, Form::kReduceScatter)
HUSHRING_NON_BLOCKING(MPI_Iallreduce_c, MPI_Count)
HUSHRING_PERSISTENT(MPI_Allreduce_init_c, MPI_Count)
#endif

int MPI_Comm_free(MPI_Comm* comm) { return Communicator::free(comm, PMPI_Comm_free); }

int MPI_Comm_disconnect(MPI_Comm* comm) { return Communicator::free(comm, PMPI_Comm_disconnect); }

int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* made) { return prepared(PMPI_Comm_dup(comm, made), made); }

int MPI_Comm_dup_with_info(MPI_Comm comm, MPI_Info info, MPI_Comm* made) {
  return prepared(PMPI_Comm_dup_with_info(comm, info, made), made);
}

int MPI_Comm_split(MPI_Comm comm, int colour, int key, MPI_Comm* made) {
  return prepared(PMPI_Comm_split(comm, colour, key, made), made);
}

int MPI_Comm_split_type(MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm* made) {
  return prepared(PMPI_Comm_split_type(comm, type, key, info, made), made);
}

int MPI_Comm_create(MPI_Comm comm, MPI_Group group, MPI_Comm* made) {
  return prepared(PMPI_Comm_create(comm, group, made), made);
}

int MPI_Comm_create_group(MPI_Comm comm, MPI_Group group, int tag, MPI_Comm* made) {
  return prepared(PMPI_Comm_create_group(comm, group, tag, made), made);
}

int MPI_Intercomm_merge(MPI_Comm comm, int high, MPI_Comm* made) {
  return prepared(PMPI_Intercomm_merge(comm, high, made), made);
}

int MPI_Cart_create(MPI_Comm comm, int dimensions, const int sizes[], const int periodic[], int reorder,
                    MPI_Comm* made) {
  return prepared(PMPI_Cart_create(comm, dimensions, sizes, periodic, reorder, made), made);
}

int MPI_Cart_sub(MPI_Comm comm, const int kept[], MPI_Comm* made) {
  return prepared(PMPI_Cart_sub(comm, kept, made), made);
}

int MPI_Graph_create(MPI_Comm comm, int nodes, const int index[], const int edges[], int reorder, MPI_Comm* made) {
  return prepared(PMPI_Graph_create(comm, nodes, index, edges, reorder, made), made);
}

int MPI_Dist_graph_create(MPI_Comm comm, int count, const int sources[], const int degrees[], const int targets[],
                          const int weights[], MPI_Info info, int reorder, MPI_Comm* made) {
  return prepared(PMPI_Dist_graph_create(comm, count, sources, degrees, targets, weights, info, reorder, made), made);
}

int MPI_Dist_graph_create_adjacent(MPI_Comm comm, int inward, const int sources[], const int sourceWeights[],
                                   int outward, const int targets[], const int targetWeights[], MPI_Info info,
                                   int reorder, MPI_Comm* made) {
  return prepared(PMPI_Dist_graph_create_adjacent(comm, inward, sources, sourceWeights, outward, targets, targetWeights,
                                                  info, reorder, made),
                  made);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
