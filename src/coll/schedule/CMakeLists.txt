hushring_layer(schedule
  blocks.cc cost_model.cc operand.cc patterns.cc recorder.cc schedule.cc selection.cc short_bruck.cc)
target_link_libraries(hushring_schedule PUBLIC hushring_base)
# All ranks must choose alike, and only some machines would fuse a multiply and an add.
target_compile_options(hushring_schedule PRIVATE -ffp-contract=off)
