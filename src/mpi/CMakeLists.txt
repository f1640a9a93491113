# What seals any MPI. It includes no mpi.h.
hushring_layer(mpi parameter_files.cc start.cc variables.cc)
target_link_libraries(hushring_mpi PUBLIC hushring_base)

# hushring_mpi_library(TARGET FOLDER...): the profiling library for the MPI whose mpi.h is in one of the folders. Its
# name has that MPI's family and release, and the guard loads it into no other. It takes MPI's symbols from the process,
# so it never brings in a second MPI. No target is made for an MPI that the guard would refuse, or that has one.
function(hushring_mpi_library target)
  find_file(mpi_header mpi.h PATHS ${ARGN} NO_DEFAULT_PATH NO_CACHE)
  if(mpi_header)
    file(STRINGS ${mpi_header} lines REGEX "^#define +(OMPI_M[AJIN]+OR_VERSION|MPICH_VERSION|I_MPI_VERSION|MVAPICH2?_VERSION) ")
  endif()
  if(lines MATCHES "OMPI_MAJOR_VERSION +([45]);#define +OMPI_MINOR_VERSION +([0-9]+)")
    set(name openmpi-${CMAKE_MATCH_1}.${CMAKE_MATCH_2})
  elseif(lines MATCHES "^#define +MPICH_VERSION +\"([34]\\.[0-9]+)[^;]*$")
    set(name mpich-${CMAKE_MATCH_1})
  else()
    return()
  endif()
  get_property(made GLOBAL PROPERTY mpi_libraries)
  if(name IN_LIST made)
    return()
  endif()
  set_property(GLOBAL APPEND PROPERTY mpi_libraries ${name})
  set(sources arithmetic.cc calls.cc communicators.cc completion.cc errors.cc joining.cc memory.cc reduction.cc
    requests.cc)
  list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/profiling/)
  set(map ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/profiling/exports.map)
  add_library(${target} MODULE ${sources})
  target_include_directories(${target} SYSTEM PRIVATE ${ARGN} ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(${target} PRIVATE MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
  target_link_libraries(${target} PRIVATE hushring_base hushring_library)
  # The guard redirects MPI's functions once this is loaded, so its imports must be bound by then.
  target_link_options(${target} PRIVATE LINKER:--version-script=${map},-Bsymbolic,-z,nodelete,-z,relro,-z,now)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME hushring-${name} LINK_DEPENDS ${map} INSTALL_RPATH $ORIGIN
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endfunction()

if(HUSHRING_MPI)
  find_package(MPI QUIET COMPONENTS C)
  if(MPI_C_FOUND)
    hushring_mpi_library(hushring_mpi_profiling ${MPI_C_INCLUDE_DIRS} ${MPI_C_HEADER_DIR} ${CMAKE_C_IMPLICIT_INCLUDE_DIRECTORIES})
  endif()
endif()
if(TARGET hushring_mpi_profiling)
  install(TARGETS hushring_mpi_profiling LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
else()
  message(STATUS "Building no profiling library for MPI, which will be sealed but run its reductions itself")
endif()
