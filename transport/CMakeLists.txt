ckpt_library(transport PUBLIC ckpt_encryption ckpt_io PRIVATE OpenSSL::SSL pugixml::pugixml ${CMAKE_DL_LIBS})
target_compile_definitions(ckpt_transport PRIVATE ASIO_STANDALONE ASIO_NO_DEPRECATED)
