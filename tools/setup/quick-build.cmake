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

  # As one unit each, these take a third of the time. The files that stay apart have local names in
  # common with others.
  foreach(library base format pipeline store encryption os gpu criu process engine job io transport)
    set_target_properties(ckpt_${library} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endforeach()
  set_target_properties(ckpt PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  file(GLOB apart core/process/kinds/*.cpp tools/ckpt/commands/*.cpp core/process/*attachment*.cpp
    core/process/container/spec.cpp core/process/saved_files/[ct]*.cpp core/job/journal.cpp core/job/restore.cpp
    core/criu/pages.cpp core/criu/trial_files.cpp core/engine/stream_engine.cpp
    tools/ckpt/containers/runtime.cpp tools/ckpt/containers/criu_rpc.cpp)
  set_source_files_properties(${apart}
    TARGET_DIRECTORY ckpt ckpt_criu ckpt_process ckpt_engine ckpt_job
    PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()
cmake_language(DEFER CALL make_build_quick)
