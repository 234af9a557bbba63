ckpt_library(engine PUBLIC ckpt_gpu ckpt_pipeline)

set(agent_file "${PROJECT_BINARY_DIR}/core/agent/libckpt_agent.so")
set_source_files_properties(stream/agent_library.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPT_AGENT_FILE="${agent_file}" OBJECT_DEPENDS "${agent_file}")
add_dependencies(ckpt_engine ckpt_agent)
