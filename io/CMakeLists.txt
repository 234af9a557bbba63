ckpt_library(io PUBLIC ckpt_store PRIVATE PkgConfig::uring)
