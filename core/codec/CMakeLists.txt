ckpt_library(codec PUBLIC ckpt_format PRIVATE PkgConfig::zstd PkgConfig::hwy)
# Highway includes some of these files in themselves, once for each instruction set.
set_target_properties(ckpt_codec PROPERTIES UNITY_BUILD OFF)
