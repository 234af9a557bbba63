ckpt_library(store PUBLIC ckpt_pipeline)
