hushring_layer(net
  acceptor.cc channel.cc chopper.cc connector.cc control.cc lane.cc listener.cc listener_family.cc network.cc payload_keys.cc profile.cc
  lingering.cc liveness.cc tcp/spool.cc
  reactor.cc receiver.cc sender.cc session.cc staging_pool.cc wire.cc workspace.cc
  discovery.cc message_stream.cc nccl_configuration.cc transport.cc inner/inner_fabric.cc inner/net_plugin.cc
  rail_survey.cc search.cc tcp/dialer.cc tcp/routing.cc
  tcp/address.cc tcp/interfaces.cc tcp/socket.cc)
target_link_libraries(hushring_net PUBLIC hushring_crypto PRIVATE nlohmann_json::nlohmann_json)

if(BUILT_WITH_UCX)
  target_sources(hushring_net PRIVATE ucx/conduit.cc ucx/library.cc ucx/ucx_fabric.cc ucx/worker.cc)
  target_include_directories(hushring_net SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
else()
  message(NOTICE "Building without UCX, so without InfiniBand and RoCE")
  target_sources(hushring_net PRIVATE ucx/absent.cc)
endif()

add_subdirectory(tuning)
