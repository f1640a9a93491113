add_executable(mpc_train train.cu)
target_link_libraries(mpc_train PRIVATE hushring_options hushring_cudart hushring::hushring)
target_compile_options(mpc_train PRIVATE -Xcompiler=-O0) # host code has little to do, and compiles faster
set_target_properties(mpc_train PROPERTIES CUDA_STANDARD 17)
if(NOT architectures_chosen)
  set_target_properties(mpc_train PROPERTIES CUDA_ARCHITECTURES 80) # with PTX, which later GPUs compile
endif()
