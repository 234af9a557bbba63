ckpt_library(criu PUBLIC ckpt_os ckpt_pipeline)

set(probe_file "${PROJECT_BINARY_DIR}/core/probe/libckpt_probe.so")
set_source_files_properties(thread_probe.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPT_PROBE_FILE="${probe_file}" OBJECT_DEPENDS "${probe_file}")
add_dependencies(ckpt_criu ckpt_probe)
