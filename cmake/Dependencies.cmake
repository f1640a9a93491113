# Libraries that the product needs. scripts/setup.sh installs them on Debian and Ubuntu.
find_path(GCRYPT_INCLUDE_DIR gcrypt.h REQUIRED)
find_library(GCRYPT_LIBRARY gcrypt REQUIRED)
find_path(NVTX_INCLUDE_DIR nvtx3/nvToolsExt.h HINTS ${CUDAToolkit_INCLUDE_DIRS} REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 2 REQUIRED)
# These two libraries are loaded at run time. Headers that are too old count as missing.
if(HUSHRING_VERBS)
  find_path(VERBS_INCLUDE_DIR infiniband/verbs.h)
  if(VERBS_INCLUDE_DIR)
    file(STRINGS ${VERBS_INCLUDE_DIR}/infiniband/verbs.h recent REGEX "IBV_ACCESS_RELAXED_ORDERING") # rdma-core 28
    if(recent)
      set(BUILT_WITH_VERBS ON)
    endif()
  endif()
endif()
if(HUSHRING_UCX)
  find_path(UCX_INCLUDE_DIR ucp/api/ucp.h)
  if(UCX_INCLUDE_DIR)
    file(STRINGS ${UCX_INCLUDE_DIR}/ucp/api/ucp.h recent REGEX "UCP_OP_ATTR_FIELD_MEMH") # UCX 1.13
    if(recent)
      set(BUILT_WITH_UCX ON)
    endif()
  endif()
endif()
if(HUSHRING_IPSEC_MB)
  find_path(IPSEC_MB_INCLUDE_DIR intel-ipsec-mb.h)
  find_library(IPSEC_MB_LIBRARY IPSec_MB)
endif()

# Only the tests and benchmarks link NCCL.
if(HUSHRING_TESTS)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${NCCL_ROOT} PATH_SUFFIXES include REQUIRED)
  find_library(NCCL_LIBRARY libnccl.so.2 HINTS ${NCCL_ROOT} PATH_SUFFIXES lib REQUIRED)
  add_library(NCCL::nccl SHARED IMPORTED GLOBAL)
  set_target_properties(NCCL::nccl PROPERTIES
    IMPORTED_LOCATION ${NCCL_LIBRARY} INTERFACE_INCLUDE_DIRECTORIES ${NCCL_INCLUDE_DIR})
endif()
