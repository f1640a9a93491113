hushring_layer(net
  network.cc
  channel/channel.cc channel/chunk_sizer.cc channel/data_link.cc channel/payload_keys.cc channel/receiver.cc
  channel/sender.cc channel/staging_pool.cc channel/stream_receiver.cc channel/stream_sender.cc
  channel/verbs_link.cc channel/verbs_receiver.cc channel/verbs_sender.cc channel/workspace.cc
  connection/acceptor.cc connection/connector.cc connection/control.cc connection/lingering.cc connection/listener.cc
  connection/listener_family.cc connection/liveness.cc connection/message_stream.cc connection/rail_survey.cc
  connection/reactor.cc connection/search.cc connection/session.cc connection/verbs_attempt.cc connection/wire.cc
  transport/device_staging.cc transport/discovery.cc transport/locked_memory.cc transport/nccl_configuration.cc
  transport/transport.cc transport/verbs/options.cc
  transport/inner/inner_fabric.cc transport/inner/net_plugin.cc
  transport/tcp/address.cc transport/tcp/dialer.cc transport/tcp/interfaces.cc transport/tcp/routing.cc
  transport/tcp/socket.cc transport/tcp/spool.cc)
target_link_libraries(hushring_net PUBLIC hushring_engine)

if(BUILT_WITH_VERBS)
  target_sources(hushring_net PRIVATE transport/verbs/library.cc transport/verbs/port.cc
    transport/verbs/verbs_fabric.cc transport/verbs/verbs_queue_pairs.cc)
  target_include_directories(hushring_net SYSTEM PRIVATE ${VERBS_INCLUDE_DIR})
else()
  message(NOTICE "Building without verbs, so `auto` will not use InfiniBand or RoCE: install libibverbs-dev")
  target_sources(hushring_net PRIVATE transport/verbs/absent.cc)
endif()

if(BUILT_WITH_UCX)
  target_sources(hushring_net PRIVATE
    transport/ucx/library.cc transport/ucx/ucx_fabric.cc transport/ucx/ucx_socket.cc transport/ucx/worker.cc)
  target_include_directories(hushring_net SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
else()
  message(NOTICE "Building without UCX, which needs the headers of 1.13 or later")
  target_sources(hushring_net PRIVATE transport/ucx/absent.cc)
endif()
hushring_for_every_record(channel/channel.cc channel/receiver.cc channel/staging_pool.cc channel/verbs_link.cc
  channel/verbs_receiver.cc channel/verbs_sender.cc transport/verbs/verbs_queue_pairs.cc)
