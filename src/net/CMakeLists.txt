hushring_layer(net
  acceptor.cc channel.cc chopper.cc connector.cc control.cc lane.cc listener.cc listener_family.cc network.cc payload_keys.cc profile.cc
  reactor.cc receiver.cc sender.cc session.cc staging_pool.cc wire.cc
  tcp/address.cc tcp/interfaces.cc tcp/socket.cc)
target_link_libraries(hushring_net PUBLIC hushring_crypto PRIVATE nlohmann_json::nlohmann_json)

add_subdirectory(tuning)
