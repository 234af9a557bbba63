ckpt_library(supervisor PUBLIC ckpt_job)
