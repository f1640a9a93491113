add_executable(nccl_rank operations.cc rank.cc)
target_include_directories(nccl_rank PRIVATE ..)
target_link_libraries(nccl_rank PRIVATE hushring_base hushring_cudart hushring_nccl)
add_dependencies(nccl_rank softgpu)

include(../support/pytest.cmake)
pytest_each(nccl test_collectives.py)
pytest_each(nccl test_collnet.py)
pytest_each(nccl test_loading.py)
pytest_each(nccl test_transports.py)

add_executable(nccl_environment_test environment_test.cc)
target_link_libraries(nccl_environment_test PRIVATE hushring_nccl_environment GTest::gtest_main)
gtest_discover_tests(nccl_environment_test TEST_PREFIX nccl.)
