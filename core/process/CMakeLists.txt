ckpt_library(process PUBLIC ckpt_criu)
