add_executable(ckpt
  ckpt/command_line.cpp ckpt/cuda_checkpoint.cpp ckpt/execute.cpp ckpt/hooks.cpp ckpt/location.cpp
  ckpt/main.cpp ckpt/migration_host.cpp ckpt/progress_bar.cpp ckpt/result.cpp ckpt/worker.cpp
  ckpt/commands/check.cpp ckpt/commands/copy.cpp ckpt/commands/inspect.cpp ckpt/commands/keygen.cpp
  ckpt/commands/migrate.cpp ckpt/commands/recover.cpp ckpt/commands/restore.cpp
  ckpt/commands/resume.cpp ckpt/commands/run.cpp ckpt/commands/save.cpp ckpt/commands/serve.cpp
  ckpt/commands/status.cpp ckpt/commands/suspend.cpp ckpt/commands/verify.cpp)
target_link_libraries(ckpt PRIVATE ckpt_job ckpt_io ckpt_transport CLI11::CLI11)
set_source_files_properties(ckpt/command_line.cpp ckpt/cuda_checkpoint.cpp PROPERTIES
  COMPILE_OPTIONS -Os)  # they run once, and are slow to compile

add_executable(sample_job demo/sample_job.cpp)
target_link_libraries(sample_job PRIVATE ckpt_pipeline ${CMAKE_DL_LIBS})

include(package/install.cmake)
