add_library(hushring_perf_core STATIC report.cc runner.cc sweep.cc values.cc
  modes/bandwidth.cc modes/collective.cc modes/nccl.cc modes/pair.cc modes/pingpong.cc
  $<TARGET_OBJECTS:hushring_library>)  # the C API, linked in, so that the program can be copied alone
target_include_directories(hushring_perf_core PUBLIC .. PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(hushring_perf_core PUBLIC hushring_tune hushring_nccl PRIVATE nlohmann_json::nlohmann_json)

add_executable(hushring_perf main.cc)
target_link_libraries(hushring_perf PRIVATE hushring_perf_core CLI11::CLI11)
add_dependencies(hushring_perf hushring_plugin)
set_target_properties(hushring_perf PROPERTIES OUTPUT_NAME hushring-perf EXPORT_NAME perf)
set_source_files_properties(main.cc PROPERTIES COMPILE_OPTIONS -O0)
if(NCCL_ROOT)
  set_target_properties(hushring_perf PROPERTIES BUILD_RPATH ${NCCL_ROOT}/lib)
endif()
