#include "mpi/profiling/arithmetic.h"

#include <algorithm>
#include <initializer_list>

namespace hushring::mpi {
namespace {

using enum Arithmetic::Conversion;

enum class Kind { kOther, kSigned, kUnsigned, kSignedWithoutLogic, kFloat, kComplex, kBool, kByte };

Kind kindOf(MPI_Datatype type) {
  const auto among = [&](std::initializer_list<MPI_Datatype> types) { return std::ranges::count(types, type) > 0; };
  // An MPI without Fortran gives its types this value.
  if (type == MPI_DATATYPE_NULL) return Kind::kOther;
  if (among({MPI_FLOAT, MPI_DOUBLE, MPI_REAL, MPI_DOUBLE_PRECISION, MPI_REAL4, MPI_REAL8})) return Kind::kFloat;
  if (among({MPI_INT, MPI_LONG, MPI_LONG_LONG, MPI_SHORT, MPI_SIGNED_CHAR, MPI_INT8_T, MPI_INT16_T, MPI_INT32_T,
             MPI_INT64_T})) {
    return Kind::kSigned;
  }
  if (among({MPI_UNSIGNED, MPI_UNSIGNED_LONG, MPI_UNSIGNED_LONG_LONG, MPI_UNSIGNED_SHORT, MPI_UNSIGNED_CHAR,
             MPI_UINT8_T, MPI_UINT16_T, MPI_UINT32_T, MPI_UINT64_T})) {
    return Kind::kUnsigned;
  }
  if (among({MPI_INTEGER, MPI_INTEGER1, MPI_INTEGER2, MPI_INTEGER4, MPI_INTEGER8, MPI_AINT, MPI_OFFSET, MPI_COUNT})) {
    return Kind::kSignedWithoutLogic;
  }
  if (among({MPI_C_FLOAT_COMPLEX, MPI_C_DOUBLE_COMPLEX, MPI_CXX_FLOAT_COMPLEX, MPI_CXX_DOUBLE_COMPLEX, MPI_COMPLEX,
             MPI_DOUBLE_COMPLEX, MPI_COMPLEX8, MPI_COMPLEX16})) {
    return Kind::kComplex;
  }
  if (among({MPI_C_BOOL, MPI_CXX_BOOL})) return Kind::kBool;
  return type == MPI_BYTE ? Kind::kByte : Kind::kOther;
}

std::optional<hushring_op> operationOf(MPI_Op op) {
  if (op == MPI_SUM) return HUSHRING_SUM;
  if (op == MPI_PROD) return HUSHRING_PROD;
  if (op == MPI_MAX) return HUSHRING_MAX;
  if (op == MPI_MIN) return HUSHRING_MIN;
  if (op == MPI_BAND || op == MPI_LAND) return HUSHRING_AND;
  if (op == MPI_BOR || op == MPI_LOR) return HUSHRING_OR;
  if (op == MPI_BXOR || op == MPI_LXOR) return HUSHRING_XOR;
  return std::nullopt;
}

std::optional<Arithmetic> ofFloats(hushring_op op, size_t bytes, size_t numbers) {
  const size_t each = bytes / numbers;
  if (each != 4 && each != 8) return std::nullopt;
  return Arithmetic{each == 4 ? HUSHRING_FLOAT32 : HUSHRING_FLOAT64, op, bytes, each, numbers};
}

Arithmetic ofIntegers(hushring_op op, size_t bytes, bool isSigned) {
  if (bytes == 1) return {isSigned ? HUSHRING_INT8 : HUSHRING_UINT8, op, 1, 1};
  if (bytes == 8) return {isSigned ? HUSHRING_INT64 : HUSHRING_UINT64, op, 8, 8};
  const Arithmetic::Conversion widening = isSigned ? kWidenSigned : kWidenUnsigned;
  return {isSigned ? HUSHRING_INT32 : HUSHRING_UINT32, op, bytes, 4, 1, bytes == 2 ? widening : kNone};
}

template <class From, class To>
void cast(const void* from, void* to, size_t count) {
  std::copy_n(static_cast<const From*>(from), count, static_cast<To*>(to));
}

template <class Body>
void withUnsigned(size_t bytes, Body body) {
  if (bytes == 1) body(uint8_t{});
  if (bytes == 2) body(uint16_t{});
  if (bytes == 4) body(uint32_t{});
  if (bytes == 8) body(uint64_t{});
}

}  // namespace

std::optional<Arithmetic> Arithmetic::of(MPI_Datatype datatype, MPI_Op mpiOp) {
  const Kind kind = kindOf(datatype);
  const std::optional<hushring_op> op = operationOf(mpiOp);
  int size = 0;
  if (kind == Kind::kOther || !op || PMPI_Type_size(datatype, &size) != MPI_SUCCESS) return std::nullopt;
  const auto bytes = static_cast<size_t>(size);
  const bool logical = mpiOp == MPI_LAND || mpiOp == MPI_LOR || mpiOp == MPI_LXOR;
  const bool bitwise = !logical && *op >= HUSHRING_AND;

  if (kind == Kind::kFloat) return logical || bitwise ? std::nullopt : ofFloats(*op, bytes, 1);
  if (kind == Kind::kComplex) return *op == HUSHRING_SUM ? ofFloats(*op, bytes, 2) : std::nullopt;
  if (bytes != 1 && bytes != 2 && bytes != 4 && bytes != 8) return std::nullopt;
  if (logical) {
    if (kind == Kind::kByte || kind == Kind::kSignedWithoutLogic) return std::nullopt;
    return Arithmetic{HUSHRING_UINT8, *op, bytes, 1, 1, kToTruth};
  }
  if (kind == Kind::kBool || (kind == Kind::kByte && !bitwise)) return std::nullopt;
  if (bitwise && bytes == 2) return Arithmetic{HUSHRING_UINT8, *op, 2, 1, 2};
  return ofIntegers(*op, bytes, kind == Kind::kSigned || kind == Kind::kSignedWithoutLogic);
}

void Arithmetic::toNumbers(const void* elements, void* converted, size_t count) const {
  if (conversion == kWidenSigned) cast<int16_t, int32_t>(elements, converted, count);
  if (conversion == kWidenUnsigned) cast<uint16_t, uint32_t>(elements, converted, count);
  if (conversion != kToTruth) return;
  withUnsigned(elementBytes, [&]<class T>(T) { cast<T, bool>(elements, converted, count); });
}

void Arithmetic::toElements(const void* converted, void* elements, size_t count) const {
  if (conversion != kToTruth) return cast<uint32_t, uint16_t>(converted, elements, count);
  withUnsigned(elementBytes, [&]<class T>(T) { cast<uint8_t, T>(converted, elements, count); });
}

}  // namespace hushring::mpi
