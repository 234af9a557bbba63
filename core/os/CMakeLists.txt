ckpt_library(os PUBLIC ckpt_format PRIVATE PkgConfig::mnl)
