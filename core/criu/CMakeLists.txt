ckpt_library(criu PUBLIC ckpt_os ckpt_pipeline)
ckpt_embed(criu probe)
