ckpt_library(arbiter PUBLIC ckpt_engine)
