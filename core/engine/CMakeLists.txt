ckpt_library(engine PUBLIC ckpt_gpu ckpt_pipeline ckpt_kernels)
ckpt_embed(engine agent)
