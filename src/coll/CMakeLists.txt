# Apart, since the fuzzers link schedules without the kernels.
hushring_layer(schedule
  schedule/blocks.cc schedule/cost_model.cc schedule/operand.cc schedule/patterns.cc schedule/recorder.cc
  schedule/schedule.cc schedule/selection.cc schedule/short_bruck.cc)
target_link_libraries(hushring_schedule PUBLIC hushring_base)
# All ranks must choose alike, and only some machines would fuse a multiply and an add.
target_compile_options(hushring_schedule PRIVATE -ffp-contract=off)

hushring_layer(coll
  communicator.cc on_demand_gpu.cc runtime.cc
  aggregator/client.cc aggregator/protocol.cc aggregator/server.cc aggregator/team.cc
  bootstrap/address_choice.cc bootstrap/launcher.cc bootstrap/party_file.cc bootstrap/rendezvous.cc
  group/backoff.cc group/group.cc group/local_member.cc group/member.cc group/sealed_pipe.cc group/shared_pipe.cc
  group/shared_segment.cc
  plan/block_plan.cc plan/call.cc plan/plan.cc plan/planner.cc
  run/batch_lane.cc run/dispatcher.cc run/executor.cc run/masker.cc run/matcher.cc run/tree.cc)
target_link_libraries(hushring_coll
  PUBLIC hushring_net hushring_schedule PRIVATE hushring_kernels nlohmann_json::nlohmann_json)
# Optimising the JSON parser would double the time to compile it.
set_source_files_properties(bootstrap/party_file.cc PROPERTIES COMPILE_OPTIONS -O0)
