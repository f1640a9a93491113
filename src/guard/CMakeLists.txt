# The bytes on the wire, apart from sockets, so that the fuzzer can link them.
hushring_layer(guard_wire core/handshake.cc core/records.cc)
target_link_libraries(hushring_guard_wire PUBLIC hushring_net)

add_library(hushring_guard_core MODULE
  core/calls.cc core/connection.cc core/dialer.cc core/evidence.cc core/listener.cc core/loop.cc core/process.cc
  core/responder.cc core/stand_in.cc)
target_link_libraries(hushring_guard_core PRIVATE hushring_guard_wire hushring_mpi)
set_target_properties(hushring_guard_core PROPERTIES OUTPUT_NAME hushring-guard-core)
hushring_export_only(hushring_guard_core core/exports.map)

add_library(hushring_guard SHARED
  preload/calls.cc preload/coverage.cc preload/epoll.cc preload/imports.cc preload/libc.cc preload/loading.cc
  preload/mpi.cc preload/notices.cc)
add_dependencies(hushring_guard hushring_guard_core)
set_target_properties(hushring_guard PROPERTIES OUTPUT_NAME hushring-guard CXX_VISIBILITY_PRESET hidden)
target_link_libraries(hushring_guard PRIVATE hushring_options Threads::Threads ${CMAKE_DL_LIBS})
# Every process of a job loads it, so it links only libc. That rules out the sanitizers' runtimes too.
target_compile_options(hushring_guard PRIVATE -fno-exceptions -fno-threadsafe-statics)
target_link_options(hushring_guard PRIVATE LINKER:--as-needed,-Bsymbolic)
if(HUSHRING_SANITIZE)
  get_target_property(sources hushring_guard SOURCES)
  set_source_files_properties(${sources} PROPERTIES COMPILE_OPTIONS
    "-fno-sanitize=all;-fsanitize=undefined;-fno-sanitize=vptr;-fsanitize-undefined-trap-on-error;-U_GLIBCXX_ASSERTIONS")
  target_link_libraries(hushring_guard PRIVATE -fno-sanitize=all)
endif()
hushring_export_only(hushring_guard preload/exports.map)
