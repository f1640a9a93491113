# Real verbs, in the virtual machine of machine.py. `make test-rdma` runs all of these, and `make test` the short one.
if(NOT BUILT_WITH_VERBS)
  return()
endif()
find_library(VERBS_LIBRARY ibverbs REQUIRED)
add_library(verbs-tap MODULE verbs_tap.c)
target_compile_definitions(verbs-tap PRIVATE _GNU_SOURCE)
target_include_directories(verbs-tap SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})
target_link_libraries(verbs-tap PRIVATE hushring_options ${VERBS_LIBRARY} ${CMAKE_DL_LIBS})
target_link_options(verbs-tap PRIVATE LINKER:--no-as-needed)

# add_guest_test(NAME SECONDS WORD... [CONFIGURATIONS name])
function(add_guest_test name seconds)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "CONFIGURATIONS" "")
  if(arg_CONFIGURATIONS)
    set(only CONFIGURATIONS ${arg_CONFIGURATIONS})
  endif()
  add_test(NAME rdma.${name} ${only}
    COMMAND ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/machine.py run ${arg_UNPARSED_ARGUMENTS})
  math(EXPR longer "${seconds} + 30")
  set_tests_properties(rdma.${name} PROPERTIES SKIP_RETURN_CODE 77 PROCESSORS 2 TIMEOUT ${longer}
    ENVIRONMENT "${PYTHON_TEST_VARIABLES};TEST_RDMA_SECONDS=${seconds}")
endfunction()

set(pytest ${Python3_EXECUTABLE} -m pytest -v -rs -p no:cacheprovider)
add_guest_test(short 240 ${CMAKE_CURRENT_SOURCE_DIR}/short.sh)
add_guest_test(softroce 3600 ${pytest} ${CMAKE_CURRENT_SOURCE_DIR}/test_softroce.py CONFIGURATIONS rdma)
add_guest_test(conformance 3600 ${pytest} ${PROJECT_SOURCE_DIR}/tests/fronts/plugin/test_conformance.py -k verbs
  CONFIGURATIONS rdma)
add_guest_test(api 1200 $<TARGET_FILE:api_tests> --gtest_filter=*Fabrics*/verbs CONFIGURATIONS rdma)
