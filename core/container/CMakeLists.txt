ckpt_library(container PUBLIC ckpt_resources)
