ckpt_library(oci PUBLIC ckpt_command_line)
