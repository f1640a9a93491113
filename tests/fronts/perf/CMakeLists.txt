add_executable(perf_test fit_test.cc rendezvous_test.cc values_test.cc)
target_link_libraries(perf_test PRIVATE hushring_perf_core GTest::gmock_main)
gtest_discover_tests(perf_test TEST_PREFIX perf. PROPERTIES LABELS perf)

add_library(short_nccl MODULE short_nccl.cc)
target_link_libraries(short_nccl PRIVATE hushring_options NCCL::nccl CUDA::toolkit)

add_custom_target(gpu_check_programs)
add_dependencies(gpu_check_programs api_device_tests hushring_plugin_alias nccl-pair
  hazards hushring_cli hushring_perf kernel-bench kernel_tests kernel_tests_table rehearsal_test softgpu)

pytest_each(perf test_bench.py)
pytest_each(perf test_collective_modes.py)
pytest_each(perf test_gpu_check.py)
pytest_each(perf test_hushring_perf.py)
pytest_each(perf test_tune.py)
