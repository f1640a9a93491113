hushring_layer(kernels
  device_engine.cc gpu_direct.cc key_table.cc mailbox.cc pinned_staging.cc self_test.cc
  device/worker.cu
  helper/copy_helper.cc helper/helper_process.cc helper/host_runner.cc helper/proof.cc helper/spawn.cc helper/stand_in.cu
  helper/takeover_engine.cc
  escort/escort.cc escort/gpu_runtime.cc escort/marker.cu escort/monitor_threads.cc escort/runtime_calls.cc
  escort/sweeper.cc escort/watchdog.cc)
target_link_libraries(hushring_kernels PUBLIC hushring_engine hushring_cudart)
file(RELATIVE_PATH libraries_from_bin ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
set_property(SOURCE helper/spawn.cc APPEND PROPERTY COMPILE_DEFINITIONS HUSHRING_LIBRARY_FOLDER="${libraries_from_bin}")

# It lies beside the plugin in every kind of install, and links nothing of ours or of CUDA's.
add_executable(hushring_copy_helper helper/main.cc)
target_include_directories(hushring_copy_helper SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(hushring_copy_helper PRIVATE hushring_options Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(hushring_copy_helper PROPERTIES
  OUTPUT_NAME hushring-copy-helper RUNTIME_OUTPUT_DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
hushring_for_every_record(device_engine.cc mailbox.cc)
