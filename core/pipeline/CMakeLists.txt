ckpt_library(pipeline PUBLIC ckpt_codec)
