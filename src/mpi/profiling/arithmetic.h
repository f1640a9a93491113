// MPI's predefined types and operations, in the C API's terms.
#pragma once

#include <hushring/hushring.h>
#include <mpi.h>

#include <optional>

namespace hushring::mpi {

struct Arithmetic {
  // How elements become numbers that the C API has.
  enum class Conversion { kNone, kWidenSigned, kWidenUnsigned, kToTruth };

  hushring_type type;
  hushring_op op;
  size_t elementBytes;  // of MPI's type
  size_t numberBytes;   // of `type`
  size_t numbers = 1;   // for each element
  Conversion conversion = Conversion::kNone;

  // Nothing for what is left to MPI, which includes every pair that the standard forbids.
  static std::optional<Arithmetic> of(MPI_Datatype datatype, MPI_Op op);

  void toNumbers(const void* elements, void* converted, size_t count) const;
  void toElements(const void* converted, void* elements, size_t count) const;
};

}  // namespace hushring::mpi
