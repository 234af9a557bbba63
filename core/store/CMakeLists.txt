ckpt_library(store PUBLIC ckpt_os ckpt_pipeline)
