add_subdirectory(schedule)
add_subdirectory(tuning)

hushring_layer(coll
  call.cc communicator.cc dispatcher.cc executor.cc on_demand_gpu.cc plan.cc planner.cc runtime.cc tree.cc
  group/backoff.cc group/group.cc group/launcher.cc group/member.cc group/rendezvous.cc group/sealed_pipe.cc
  group/seat.cc group/shared_pipe.cc group/shared_segment.cc
  group/siting.cc
  aggregator/client.cc aggregator/protocol.cc hear/block_plan.cc hear/masker.cc)
target_link_libraries(hushring_coll PUBLIC hushring_net hushring_schedule PRIVATE hushring_escort)

# Only the C API reads party files. Optimising the JSON parser would double the time to compile it.
hushring_layer(party_file group/party_file.cc)
target_link_libraries(hushring_party_file PUBLIC hushring_crypto PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(hushring_party_file PRIVATE -O0)

# Only the command has the server.
hushring_layer(aggregator aggregator/server.cc aggregator/team.cc)
target_link_libraries(hushring_aggregator PUBLIC hushring_coll)
