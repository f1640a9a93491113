# For the tools. The plugin links none of it.
hushring_layer(tuning duplex.cc engine_timing.cc fit.cc link_timing.cc plain_socket.cc rendezvous.cc)
target_link_libraries(hushring_tuning PUBLIC hushring_net hushring_kernels)
