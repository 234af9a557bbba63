# build-release.sh adds this to the last release's build, which has to be quick rather than make a
# fast program. The target names are that release's.
function(make_build_quick)
  # Unoptimised, the agent would call into libstdc++. Since the release itself used -O2, this agent
  # also differs from the current one even if their source is the same, so the tests always see one
  # take over from the other.
  foreach(target ckpt_agent ckpt_agent_parts)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()

  # Most of the time goes into parsing the same headers for each file.
  target_precompile_headers(ckpt_process PRIVATE
    <algorithm> <chrono> <condition_variable> <filesystem> <functional> <future> <map> <mutex>
    <optional> <set> <span> <thread> <unordered_map> <variant> <fmt/core.h> <nlohmann/json.hpp>)
  foreach(target ckpt_job ckpt_io ckpt_transport ckpt)
    target_precompile_headers(${target} REUSE_FROM ckpt_process)
  endforeach()
  set_source_files_properties(tools/ckpt/command_line.cpp tools/ckpt/cuda_checkpoint.cpp
    TARGET_DIRECTORY ckpt PROPERTIES COMPILE_OPTIONS -O0)
endfunction()
cmake_language(DEFER CALL make_build_quick)
