ckpt_library(job PUBLIC ckpt_engine ckpt_process ckpt_store)
