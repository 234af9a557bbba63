ckpt_library(resources PUBLIC ckpt_criu ckpt_encryption)
