add_library(ckpt_transport STATIC
  channel.cpp client.cpp key.cpp protocol.cpp remote_peer.cpp server.cpp service.cpp tls.cpp)
target_link_libraries(ckpt_transport PUBLIC ckpt_pipeline PRIVATE OpenSSL::SSL)
target_compile_definitions(ckpt_transport PRIVATE ASIO_STANDALONE ASIO_NO_DEPRECATED)
