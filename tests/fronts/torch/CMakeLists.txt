# These tests load the libraries through the package, so they import the build's copy of it, which has bin/ and lib/.
set(package ${PROJECT_BINARY_DIR}/python)
set(in_package ENVIRONMENT PYTHONPATH=${package} ARGS -o "pythonpath=tests '${package}' examples/ddp")

# One process imports PyTorch and forks every rank, so these files are one test. It runs in PyTorch's own environment.
set(on_cpu test_backend.py test_like_gloo.py test_parties.py test_training.py)
add_test(NAME torch.install COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh)
set_tests_properties(torch.install PROPERTIES FIXTURES_SETUP torch TIMEOUT 1200)
add_pytest(torch.cpu ${on_cpu} PYTHON ${PROJECT_SOURCE_DIR}/.deps/torch/bin/python ${in_package}
  PROPERTIES FIXTURES_REQUIRED torch COST 30)

add_pytest(torch.package test_package.py ${in_package})

# `make test-torch`
foreach(kind cuda oldest newest)
  add_test(NAME torch.install_${kind} CONFIGURATIONS torch COMMAND ${PROJECT_SOURCE_DIR}/scripts/setup-torch.sh ${kind})
  set_tests_properties(torch.install_${kind} PROPERTIES FIXTURES_SETUP torch_${kind} TIMEOUT 3600)
endforeach()
foreach(kind oldest newest)
  add_pytest(torch.${kind} ${on_cpu} CONFIGURATION torch PYTHON ${PROJECT_SOURCE_DIR}/.deps/torch-${kind}/bin/python
    ENVIRONMENT COMPILER=inductor ${in_package} PROPERTIES FIXTURES_REQUIRED torch_${kind} TIMEOUT 1200)
endforeach()
add_pytest(torch.cuda test_cuda.py CONFIGURATION torch ${in_package}
  PROPERTIES FIXTURES_REQUIRED torch_cuda TIMEOUT 3600)
