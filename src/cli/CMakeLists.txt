# The plugin and the command share this table.
hushring_layer(nccl_environment ../plugin/nccl_environment.cc)
target_link_libraries(hushring_nccl_environment PUBLIC hushring_base)
