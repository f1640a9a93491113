add_executable(perf_test fit_test.cc rendezvous_test.cc values_test.cc)
target_link_libraries(perf_test PRIVATE hushring_perf_core GTest::gmock_main)
gtest_discover_tests(perf_test TEST_PREFIX perf.)

add_library(short_nccl MODULE short_nccl.cc)
target_link_libraries(short_nccl PRIVATE hushring_options NCCL::nccl CUDA::toolkit)

add_custom_target(gpu_check_programs)
add_dependencies(gpu_check_programs api_device_tests hushring_plugin nccl-pair
  hazards helper-probe helper_test hushring_cli hushring_perf kernel-bench kernel_tests kernel_tests_table softgpu)

add_pytest(perf test_bench.py test_collective_modes.py test_gpu_check.py test_hushring_perf.py test_tune.py
  EACH_FUNCTION)
set_tests_properties(perf.the_allreduce_comparisons_run perf.an_unpacked_bundle_runs_dry_and_reports_no_figures
  PROPERTIES COST 20)
