ckpt_library(codec PUBLIC ckpt_format PRIVATE PkgConfig::zstd PkgConfig::hwy)
