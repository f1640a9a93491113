hushring_layer(base
  children.cc counters.cc file.cc log.cc machine.cc numa.cc own_stats.cc pages.cc placement.cc profile.cc prometheus.cc
  settings.cc stats.cc text.cc thread.cc thread_pool.cc trace.cc)
target_include_directories(hushring_base SYSTEM PRIVATE ${NVTX_INCLUDE_DIR})
target_link_libraries(hushring_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE nlohmann_json::nlohmann_json)
