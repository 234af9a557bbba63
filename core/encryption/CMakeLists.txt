ckpt_library(encryption PUBLIC ckpt_store PRIVATE OpenSSL::Crypto)
