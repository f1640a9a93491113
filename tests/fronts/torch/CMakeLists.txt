# One process imports PyTorch and forks every rank, so these are one case. They run in PyTorch's own environment.
set(deps ${PROJECT_SOURCE_DIR}/.deps)
set(in_package ${CMAKE_COMMAND} -E env BUILD_DIR=${PROJECT_BINARY_DIR} PYTHONPATH=${PROJECT_BINARY_DIR}/python
  PYTHONPYCACHEPREFIX=${CMAKE_CURRENT_BINARY_DIR}/pycache)
set(pytest -m pytest -q -rs -p no:cacheprovider)
set(here ${CMAKE_CURRENT_SOURCE_DIR})

add_test(NAME torch.install COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh)
add_test(NAME torch.cpu COMMAND ${in_package} ${deps}/torch/bin/python ${pytest}
  ${here}/test_backend.py ${here}/test_training.py)
set_tests_properties(torch.install PROPERTIES FIXTURES_SETUP torch TIMEOUT 1200)
set_tests_properties(torch.cpu PROPERTIES FIXTURES_REQUIRED torch)

add_test(NAME torch.package COMMAND ${in_package} ${Python3_EXECUTABLE} ${pytest} ${here}/test_package.py)

# `make test-torch`
add_test(NAME torch.install_cuda CONFIGURATIONS torch COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh cuda)
add_test(NAME torch.cuda CONFIGURATIONS torch COMMAND ${in_package} ${Python3_EXECUTABLE} ${pytest} ${here}/test_cuda.py)
set_tests_properties(torch.install_cuda PROPERTIES FIXTURES_SETUP torch_cuda TIMEOUT 3600)
set_tests_properties(torch.cuda PROPERTIES FIXTURES_REQUIRED torch_cuda TIMEOUT 3600)
