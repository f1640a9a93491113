add_library(tripwire MODULE tripwire.c)
target_compile_definitions(tripwire PRIVATE _GNU_SOURCE)
target_link_libraries(tripwire PRIVATE hushring_options ${CMAKE_DL_LIBS})

include(suite.cmake)
waiting_suite(peers)
