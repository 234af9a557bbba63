# build-release.sh adds this to the last release's build, which has to be quick rather than make a
# fast program. The target names are that release's.
function(make_build_quick)
  # Unoptimised, these would call into libstdc++. Since the release itself used -O2, they also differ
  # from the current ones even if their source is the same, so the tests always see one take over
  # from the other.
  foreach(target ckpt_agent ckpt_agent_parts ckpt_probe ckpt_tracker)
    target_compile_options(${target} PRIVATE -O1)
  endforeach()
  set_source_files_properties(tools/ckpt/command_line.cpp tools/ckpt/cuda_checkpoint.cpp
    TARGET_DIRECTORY ckpt PROPERTIES COMPILE_OPTIONS -O0)
endfunction()
cmake_language(DEFER CALL make_build_quick)
