add_subdirectory(tool)

# The programs behind `make bench`. build/bin holds only what users run.
if(HUSHRING_TESTS)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/perf)
  add_custom_target(bench_programs)
  add_subdirectory(kernels)
  add_subdirectory(figures/model)
  add_subdirectory(figures/precision)
  add_subdirectory(bench/probes)
  add_dependencies(bench_programs workload_clmad_90)
endif()
