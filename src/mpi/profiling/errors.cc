#include "mpi/profiling/errors.h"

#include <map>
#include <mutex>

#include "base/error.h"
#include "base/log.h"

namespace hushring::mpi {
namespace {

struct FailureOfMpi : std::exception {
  explicit FailureOfMpi(int given) : code(given) {}
  int code;
};

// A failure is final and repeats, and MPI has room for few codes. So each message gets one, and is logged once.
int codeFor(const std::string& message) {
  static auto& mutex = *new std::mutex;
  static auto& codes = *new std::map<std::string, int>;
  const std::lock_guard lock(mutex);
  const auto [entry, fresh] = codes.try_emplace(message, MPI_ERR_OTHER);
  if (!fresh) return entry->second;
  logFatal(message.c_str());
  const std::string text = ("hushring: " + message).substr(0, MPI_MAX_ERROR_STRING - 1);
  // MPICH 4.0 loses the string of a code that is added to a predefined class.
  static int errorClass = 0;
  if (!errorClass) PMPI_Add_error_class(&errorClass);
  if (int code = 0; errorClass && PMPI_Add_error_code(errorClass, &code) == MPI_SUCCESS &&
                    PMPI_Add_error_string(code, text.c_str()) == MPI_SUCCESS) {
    entry->second = code;
  }
  return entry->second;
}

}  // namespace

void check(hushring_status status) {
  if (status != HUSHRING_SUCCESS) throw std::runtime_error(hushring_last_error());
}

void checkMpi(int code) {
  if (code != MPI_SUCCESS) throw FailureOfMpi(code);
}

int report(MPI_Comm comm, const std::exception_ptr& failure) {
  int code = MPI_ERR_OTHER;
  try {
    try {
      std::rethrow_exception(failure);
    } catch (const FailureOfMpi& error) {
      return error.code;
    } catch (...) {
      code = codeFor(currentError().what());
    }
  } catch (const std::exception&) {
    logFatal("out of memory");
  }
  PMPI_Comm_call_errhandler(comm, code);
  return code;
}

}  // namespace hushring::mpi
