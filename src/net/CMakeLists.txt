hushring_layer(net
  network.cc
  channel/channel.cc channel/chunk_sizer.cc channel/data_link.cc channel/payload_keys.cc channel/receiver.cc
  channel/sender.cc channel/staging_pool.cc channel/workspace.cc
  connection/acceptor.cc connection/connector.cc connection/control.cc connection/lingering.cc connection/listener.cc
  connection/listener_family.cc connection/liveness.cc connection/message_stream.cc connection/rail_survey.cc
  connection/reactor.cc connection/search.cc connection/session.cc connection/wire.cc
  transport/discovery.cc transport/nccl_configuration.cc transport/transport.cc
  transport/inner/inner_fabric.cc transport/inner/net_plugin.cc
  transport/tcp/address.cc transport/tcp/dialer.cc transport/tcp/interfaces.cc transport/tcp/routing.cc
  transport/tcp/socket.cc transport/tcp/spool.cc)
target_link_libraries(hushring_net PUBLIC hushring_engine)

if(BUILT_WITH_UCX)
  target_sources(hushring_net PRIVATE
    transport/ucx/library.cc transport/ucx/ucx_fabric.cc transport/ucx/ucx_socket.cc transport/ucx/worker.cc)
  target_include_directories(hushring_net SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
else()
  message(NOTICE "Building without UCX, so without InfiniBand and RoCE")
  target_sources(hushring_net PRIVATE transport/ucx/absent.cc)
endif()
