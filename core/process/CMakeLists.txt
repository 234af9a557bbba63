ckpt_library(process PUBLIC ckpt_criu ckpt_encryption)
