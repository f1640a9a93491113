# A relay that tampers with the plugin, the C API and the aggregator. run_trials.py is the entry.
add_library(detour MODULE detour.c)
target_compile_definitions(detour PRIVATE _GNU_SOURCE)
target_link_libraries(detour PRIVATE hushring_options)

set(variables ${PYTHON_TEST_VARIABLES} LD_PRELOAD=$<TARGET_FILE:detour>)
set(run_trials ${Python3_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/run_trials.py)
set(host ${run_trials} plugin api parties aggregator)
set(device ${ON_GPU} -- ${run_trials} device)
foreach(engine host device)
  add_test(NAME tampering.${engine} COMMAND ${CMAKE_COMMAND} -E env ${variables} ${${engine}})
  add_test(NAME tampering.${engine}.soak CONFIGURATIONS soak
    COMMAND ${CMAKE_COMMAND} -E env SOAK=1 ${variables} ${${engine}})
  set_tests_properties(tampering.${engine}.soak PROPERTIES LABELS soak TIMEOUT 3600)
endforeach()
set_tests_properties(tampering.host PROPERTIES COST 15)

add_pytest(tampering.repeat_rule test_repeat_rule.py)
