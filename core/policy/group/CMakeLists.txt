ckpt_library(group PUBLIC ckpt_supervisor)
