# Without MPFR there is no figure to draw.
find_path(MPFR_INCLUDE_DIR mpfr.h)
find_library(MPFR_LIBRARY mpfr)
if(MPFR_INCLUDE_DIR AND MPFR_LIBRARY)
  add_executable(float_errors precision.cc)
  target_compile_options(float_errors PRIVATE -O0) # a third of the compile time
  target_include_directories(float_errors SYSTEM PRIVATE ${MPFR_INCLUDE_DIR})
  target_link_libraries(float_errors PRIVATE hushring_engine ${MPFR_LIBRARY})

  add_custom_target(precision_figure
    COMMAND float_errors | ${PROJECT_SOURCE_DIR}/.deps/venv/bin/python -B ${CMAKE_CURRENT_SOURCE_DIR}/plot_precision.py
            ${PROJECT_SOURCE_DIR}/docs/results/figures/precision.png)
endif()
