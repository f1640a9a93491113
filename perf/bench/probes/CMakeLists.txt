find_package(OpenSSL 3 REQUIRED)

add_library(probe_support STATIC net_plugin.cc)
target_include_directories(probe_support PUBLIC ..)
target_link_libraries(probe_support PUBLIC hushring_net)
add_dependencies(probe_support hushring_plugin)

add_executable(probe c_api.cc cipher.cc main.cc mask.cc pair.cc plain_tcp.cc plugin.cc tls.cc transfer.cc)
target_link_libraries(probe PRIVATE
  probe_support hushring_library OpenSSL::SSL CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(footprint allocations.cc footprint.cc)
target_link_libraries(footprint PRIVATE probe_support hushring_cudart nlohmann_json::nlohmann_json)

add_executable(wire_bytes wire_bytes.cc)
target_link_libraries(wire_bytes PRIVATE probe_support hushring_library)

add_dependencies(bench_programs footprint probe wire_bytes hushring_cli hushring_perf softgpu)

if(BUILT_WITH_VERBS AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_executable(verbs_probe instruction_counter.cc verbs.cc)
  target_include_directories(verbs_probe PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(verbs_probe PRIVATE probe_support hushring_cudart nlohmann_json::nlohmann_json)
  set_target_properties(verbs_probe PROPERTIES OUTPUT_NAME verbs)
  add_dependencies(verbs_probe mock-verbs)
  add_dependencies(bench_programs verbs_probe)
endif()

# Without Open MPI, the comparisons that need it are skipped.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_executable(allreduce_probe allreduce.cc)
  target_link_libraries(allreduce_probe PRIVATE hushring_library hushring_tune MPI::MPI_CXX nlohmann_json::nlohmann_json)
  set_target_properties(allreduce_probe PROPERTIES OUTPUT_NAME allreduce)
  add_executable(mpi_program mpi_program.cc)
  target_link_libraries(mpi_program PRIVATE hushring_options MPI::MPI_CXX)
  add_dependencies(bench_programs allreduce_probe mpi_program hushring_cli)
endif()
if(TARGET hushring_mpi_profiling)
  add_dependencies(bench_programs hushring_mpi_profiling)
endif()
