find_package(GTest REQUIRED)
include(GoogleTest)
if(HUSHRING_PRECOMPILE)
  target_compile_definitions(GTest::gtest INTERFACE HUSHRING_WITH_GTEST)
endif()
find_package(Python3 3.10 REQUIRED)

# build/bin holds only what users run.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests/lib)

if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set(SOFTGPU_TESTS ON)
  add_subdirectory(softgpu)
  foreach(folder softgpu/tests softgpu/tests/ptx)
    set_property(DIRECTORY ${folder} PROPERTY LABELS softgpu)
  endforeach()
  if(HUSHRING_PRECOMPILE)
    target_precompile_headers(softgpu_ptx PRIVATE softgpu/ptx/warp.h softgpu/ptx/decoder.h)
    target_precompile_headers(softgpu_runtime PRIVATE ${PROJECT_SOURCE_DIR}/cmake/common.h)
  endif()
else()
  message(STATUS "Leaving out softgpu, which is for x86-64: tests of kernels need a real GPU here")
  add_custom_target(softgpu)
endif()

# `on-gpu [SOFTGPU SWITCHES] -- PROGRAM...` runs a CUDA program on the real GPU if there is one, else on softgpu.
set(ON_GPU ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/on-gpu)
file(MAKE_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
file(COPY_FILE ${CMAKE_CURRENT_SOURCE_DIR}/harness/on-gpu.sh ${ON_GPU})
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS harness/on-gpu.sh)

include(harness/pytest.cmake)
include_directories(${CMAKE_CURRENT_SOURCE_DIR})
set(unit_folders unit/host unit/schedule unit/escort unit/nccl)
foreach(folder harness/native ${unit_folders}
    gpu/kernels gpu/escort
    fronts/plugin fronts/nccl fronts/api fronts/networks fronts/cli fronts/perf fronts/torch fronts/mpc fronts/mpi
    fronts/evidence fronts/install
    security/guard security/tampering security/nonces security/strangers security/fuzz security/whole_job
    failures/peers failures/process failures/soak rdma)
  add_subdirectory(${folder})
  set_property(DIRECTORY ${folder} APPEND PROPERTY LABELS ${folder}) # as in: ctest -L unit, or -L fronts/cli
endforeach()
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/demo demo)
set_property(DIRECTORY ${PROJECT_SOURCE_DIR}/examples/demo PROPERTY LABELS examples/demo)

# What `make check` builds.
add_custom_target(unit_tests)
foreach(folder IN LISTS unit_folders)
  get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(type ${target} TYPE)
    if(type STREQUAL EXECUTABLE)
      add_dependencies(unit_tests ${target})
    endif()
  endforeach()
endforeach()
