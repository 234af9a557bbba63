ckpt_library(service PUBLIC ckpt_job ckpt_arbiter ckpt_group ckpt_io ckpt_transport)
ckpt_embed(service reaper)
