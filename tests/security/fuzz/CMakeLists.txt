# One program for all targets: under libFuzzer in the preset "fuzz", and else with a mutation loop of its own.
add_executable(fuzzer main.cc sandbox.cc targets.cc)
target_compile_options(fuzzer PRIVATE -O0) # a third of the compile time
# These by file, since their targets would bring the kernels with them.
foreach(layer hushring_nccl hushring_variables hushring_tune hushring_coll)
  target_link_libraries(fuzzer PRIVATE $<TARGET_FILE:${layer}>)
endforeach()
target_link_libraries(fuzzer PRIVATE hushring_guard_wire schedule_checker)

# sandbox.cc stands in for these. The last is std::chrono::steady_clock::now.
foreach(function socket bind connect getsockname getaddrinfo getrandom gcry_ecc_mul_point nanosleep poll sched_yield
    _ZNSt6chrono3_V212steady_clock3nowEv)
  target_link_options(fuzzer PRIVATE LINKER:--wrap=${function})
endforeach()

if(HUSHRING_LIBFUZZER)
  target_compile_definitions(fuzzer PRIVATE WITH_LIBFUZZER)
  target_compile_options(fuzzer PRIVATE -fno-sanitize=fuzzer-no-link) # only the library's edges count
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
  # The masks parse nothing, and would take minutes to optimise.
  set_property(SOURCE ${PROJECT_SOURCE_DIR}/src/engine/hear/host.cc TARGET_DIRECTORY hushring_engine
    APPEND PROPERTY COMPILE_OPTIONS -O0)
else()
  add_test(NAME fuzz.sample COMMAND fuzzer)
endif()
