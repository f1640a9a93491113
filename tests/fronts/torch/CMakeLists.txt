# These tests load the libraries through the package, so they import the build's copy of it, which has bin/ and lib/.
set(package ${PROJECT_BINARY_DIR}/python)
set(in_package ENVIRONMENT PYTHONPATH=${package} ARGS -o "pythonpath=tests '${package}' examples/ddp")

# One process imports PyTorch and forks every rank, so two files are one test. It runs in PyTorch's own environment.
add_test(NAME torch.install COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh)
set_tests_properties(torch.install PROPERTIES FIXTURES_SETUP torch TIMEOUT 1200)
add_pytest(torch.cpu test_backend.py test_training.py PYTHON ${PROJECT_SOURCE_DIR}/.deps/torch/bin/python ${in_package}
  PROPERTIES FIXTURES_REQUIRED torch COST 30)

add_pytest(torch.package test_package.py ${in_package})

# `make test-torch`
add_test(NAME torch.install_cuda CONFIGURATIONS torch COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh cuda)
set_tests_properties(torch.install_cuda PROPERTIES FIXTURES_SETUP torch_cuda TIMEOUT 3600)
add_pytest(torch.cuda test_cuda.py CONFIGURATION torch ${in_package}
  PROPERTIES FIXTURES_REQUIRED torch_cuda TIMEOUT 3600)
