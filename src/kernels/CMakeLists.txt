hushring_layer(kernels
  device_engine.cc key_table.cc mailbox.cc pinned_staging.cc self_test.cc
  device/worker.cu
  escort/end_signal.cc escort/escort.cc escort/gpu_runtime.cc escort/launching_thread.cc escort/monitor_threads.cc escort/rehearsal.cc
  escort/runtime_calls.cc escort/stand_in.cu escort/sweeper.cc escort/watchdog.cc)
target_link_libraries(hushring_kernels PUBLIC hushring_engine hushring_cudart)
