ckpt_library(service PUBLIC ckpt_job ckpt_arbiter ckpt_io ckpt_transport)
