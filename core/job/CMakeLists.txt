ckpt_library(job PUBLIC ckpt_engine ckpt_container ckpt_store)
