hushring_layer(escort
  cuda_port.cc escort.cc launching_thread.cc leash.cc patrol.cc rehearsal.cc stand_in.cu sweeper.cc watchdog.cc)
target_link_libraries(hushring_escort PUBLIC hushring_kernels)
