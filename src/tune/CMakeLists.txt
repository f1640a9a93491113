hushring_layer(tune
  collective_timer.cc duplex.cc engine_timing.cc fit.cc link_timing.cc plain_bootstrap.cc plain_socket.cc
  tune_collectives.cc tune_link.cc world.cc)
target_link_libraries(hushring_tune PUBLIC hushring_coll hushring_kernels)
