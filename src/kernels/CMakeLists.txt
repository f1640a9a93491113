hushring_layer(kernels device_engine.cc key_table.cc mailbox.cc pinned_staging.cc self_test.cc worker.cu)
target_link_libraries(hushring_kernels PUBLIC hushring_crypto hushring_cudart)

add_subdirectory(escort)
