add_executable(predict predict.cc)
target_compile_options(predict PRIVATE -O0) # a third of the compile time
target_link_libraries(predict PRIVATE hushring_schedule nlohmann_json::nlohmann_json)

add_custom_target(model_figure
  COMMAND predict | ${PROJECT_SOURCE_DIR}/.deps/venv/bin/python -B ${CMAKE_CURRENT_SOURCE_DIR}/plot.py
          ${PROJECT_SOURCE_DIR}/docs/results/figures/model.png)
