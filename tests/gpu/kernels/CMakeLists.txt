# The worker as a toolkit without clmad builds it. Linked ahead of hushring_kernels, it takes the shipped one's place.
add_library(table_worker OBJECT ${PROJECT_SOURCE_DIR}/src/kernels/device/worker.cu)
target_compile_definitions(table_worker PRIVATE HUSHRING_GHASH_TABLE)
target_link_libraries(table_worker PRIVATE hushring_options)
# Each architecture takes long to compile. With no GPU here, softgpu needs the PTX and the bundle sm_90.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE present ERROR_QUIET)
if(NOT present MATCHES "^[0-9]")
  set_target_properties(table_worker PROPERTIES CUDA_ARCHITECTURES "90-real;80-virtual")
endif()

add_library(kernel_rig STATIC rig.cc watcher.cu)
target_link_libraries(kernel_rig PUBLIC hushring_kernels GTest::gtest)

add_library(kernel_test_cases OBJECT
  arithmetic_test.cc cipher_test.cc hear_test.cc keys_test.cc mailbox_test.cc publish_test.cc
  gpu_direct_test.cc lost_gpu_test.cc)
target_link_libraries(kernel_test_cases PUBLIC kernel_rig hushring_test_support GTest::gtest_main)

add_executable(kernel_tests)
target_link_libraries(kernel_tests PRIVATE kernel_test_cases)
add_executable(kernel_tests_table)
target_link_libraries(kernel_tests_table PRIVATE table_worker kernel_test_cases)
add_dependencies(kernel_tests softgpu)
add_dependencies(kernel_tests_table softgpu)

# add_kernel_test(NAME PROGRAM GHASH_FORM FILTER [SOFTGPU SWITCHES...])
function(add_kernel_test name program form filter)
  add_test(NAME kernels.${name}
    COMMAND ${ON_GPU} --fatal-stall ${ARGN} -- $<TARGET_FILE:${program}> --gtest_filter=${filter})
  set_tests_properties(kernels.${name} PROPERTIES
    ENVIRONMENT EXPECTED_GHASH=${form} FAIL_REGULAR_EXPRESSION "Running 0 tests")
endfunction()

set(shipped_form clmad)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 13.3)
  set(shipped_form table)
endif()
add_kernel_test(cipher kernel_tests ${shipped_form} *Cipher*)
add_kernel_test(cipher_table kernel_tests_table table *Cipher*-*ChaCha*)
add_kernel_test(hear kernel_tests ${shipped_form} DeviceHear.*)
add_kernel_test(hear_table kernel_tests_table table DeviceHear.Tags* --seed 1)
add_kernel_test(engine kernel_tests ${shipped_form} -*Cipher*:DeviceHear.*:LostGpu.*)
add_kernel_test(lost_gpu kernel_tests ${shipped_form} LostGpu.*)
foreach(seed 1 2)
  add_kernel_test(shuffled_${seed} kernel_tests ${shipped_form} Races.*:Publishing.* --seed ${seed})
endforeach()

# add_seeded_soak(NAME SEEDS PROGRAM GHASH_FORM FILTER)
function(add_seeded_soak name seeds program form filter)
  add_test(NAME kernels.seeds.${name}.soak CONFIGURATIONS soak COMMAND ${PROJECT_SOURCE_DIR}/tests/harness/under-seeds.sh
    ${ON_GPU} ${seeds} $<TARGET_FILE:${program}> --gtest_filter=${filter})
  set_tests_properties(kernels.seeds.${name}.soak PROPERTIES LABELS soak ENVIRONMENT EXPECTED_GHASH=${form} TIMEOUT 3600)
endfunction()
add_seeded_soak(races 30 kernel_tests ${shipped_form} Races.*:Publishing.*)
add_seeded_soak(engine 3 kernel_tests ${shipped_form} -*Cipher*:DeviceHear.*:LostGpu.*:Races.*:Publishing.*)
add_seeded_soak(cipher 3 kernel_tests ${shipped_form} *Cipher*)
add_seeded_soak(cipher_table 3 kernel_tests_table table *Cipher*-*ChaCha*)
add_seeded_soak(hear 3 kernel_tests ${shipped_form} DeviceHear.*)
add_seeded_soak(api 3 api_device_tests ${shipped_form} *)

add_test(NAME kernels.bench COMMAND ${ON_GPU} --fatal-stall -- $<TARGET_FILE:kernel-bench> --quick)
set_tests_properties(kernels.bench PROPERTIES PASS_REGULAR_EXPRESSION "\"staging\": \"pageable\"")

cmake_path(GET CMAKE_CUDA_COMPILER PARENT_PATH cuda_tools) # CUDAToolkit_BIN_DIR is elsewhere in conda's layout

# One architecture of `make kernel-report`. Its counts are exact, so they can be a test.
if(shipped_form STREQUAL clmad)
  add_dependencies(kernel_tests workload_clmad_90)
  add_test(NAME kernels.budgets COMMAND ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/perf/kernels/kernel_report.py
    --build ${PROJECT_BINARY_DIR} --tools ${cuda_tools} --ghash clmad --arch 90)
endif()

set(check_order ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/check_order.py ${cuda_tools}/cuobjdump)
add_test(NAME kernels.order COMMAND ${check_order} $<TARGET_FILE:hushring_kernels>)
add_test(NAME kernels.order_table.soak CONFIGURATIONS soak COMMAND ${check_order} $<TARGET_FILE:kernel_tests_table>)
set_tests_properties(kernels.order_table.soak PROPERTIES LABELS soak TIMEOUT 600)
