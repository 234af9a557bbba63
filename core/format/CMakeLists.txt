ckpt_library(format PUBLIC ckpt_base nlohmann_json::nlohmann_json PRIVATE PkgConfig::xxhash)
set_source_files_properties(hash_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")
