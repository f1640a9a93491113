# From 3.25 on, this line would make the FindCUDAToolkit of CMake 3.25 fail on toolkits without nvToolsExt.
cmake_minimum_required(VERSION 3.22)
project(hushring VERSION 0.1.0 DESCRIPTION "Encrypts what GPU jobs send between nodes" LANGUAGES C CXX)

option(HUSHRING_TESTS "Build the tests, the examples and softgpu" OFF)
option(HUSHRING_PRECOMPILE "Precompile the headers of the standard library and GoogleTest" OFF)
option(HUSHRING_IPSEC_MB "Seal on the host with Intel's ipsec-mb where it is installed" ON)
option(HUSHRING_UCX "Build the UCX transport where UCX's headers are installed" ON)
set(HUSHRING_SANITIZE "" CACHE STRING "Sanitizers for host code, as for -fsanitize=")

include(GNUInstallDirs)
include(cmake/Compiler.cmake)
include(cmake/Precompile.cmake)
include(cmake/Cuda.cmake)
include(cmake/Dependencies.cmake)

foreach(layer base crypto kernels net coll api plugin cli)
  add_subdirectory(src/${layer})
endforeach()
add_subdirectory(perf)
add_subdirectory(python)
include(cmake/Package.cmake)

if(HUSHRING_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
