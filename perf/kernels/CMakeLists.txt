add_executable(kernel-bench bench.cc)
target_link_libraries(kernel-bench PRIVATE hushring_kernels CLI11::CLI11 nlohmann_json::nlohmann_json)

# For kernel_report.py: the workload, linked with the worker for one architecture and form, with line information.
add_library(kernel_workload OBJECT EXCLUDE_FROM_ALL workload.cc)
target_link_libraries(kernel_workload PUBLIC hushring_kernels CLI11::CLI11 nlohmann_json::nlohmann_json)
# Optimising the argument parser would double the time to compile these, for nothing.
set_source_files_properties(bench.cc workload.cc PROPERTIES COMPILE_OPTIONS -O0)
add_custom_target(kernel_profiles DEPENDS softgpu)
foreach(form clmad table)
  foreach(architecture 80 90 100 120)
    set(program workload_${form}_${architecture})
    add_executable(${program} EXCLUDE_FROM_ALL ${PROJECT_SOURCE_DIR}/src/kernels/device/worker.cu)
    target_link_libraries(${program} PRIVATE kernel_workload)
    target_compile_options(${program} PRIVATE -lineinfo)
    target_compile_definitions(${program} PRIVATE $<$<STREQUAL:${form},table>:HUSHRING_GHASH_TABLE>)
    set_target_properties(${program} PROPERTIES CUDA_ARCHITECTURES ${architecture})
    add_dependencies(kernel_profiles ${program})
  endforeach()
endforeach()

add_executable(nccl-pair nccl_pair.cc)
target_include_directories(nccl-pair SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
target_link_libraries(nccl-pair PRIVATE hushring_kernels)

add_executable(helper-probe filler.cu helper_probe.cc)
target_link_libraries(helper-probe PRIVATE hushring_kernels)
add_dependencies(helper-probe hushring_copy_helper)
