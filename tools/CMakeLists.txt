add_executable(ckpt
  ckpt/command_line.cpp ckpt/execute.cpp ckpt/main.cpp ckpt/progress_bar.cpp ckpt/result.cpp
  ckpt/hooks.cpp ckpt/location.cpp ckpt/migration_host.cpp ckpt/worker.cpp
  ckpt/commands/copy.cpp ckpt/commands/keygen.cpp ckpt/commands/migrate.cpp
  ckpt/commands/run.cpp ckpt/commands/serve.cpp
  ckpt/commands/check.cpp ckpt/commands/inspect.cpp ckpt/commands/recover.cpp
  ckpt/commands/restore.cpp ckpt/commands/resume.cpp ckpt/commands/save.cpp
  ckpt/commands/status.cpp ckpt/commands/suspend.cpp ckpt/commands/verify.cpp)
target_link_libraries(ckpt PRIVATE ckpt_job ckpt_io ckpt_transport CLI11::CLI11)

add_executable(sample_job demo/sample_job.cpp)
target_link_libraries(sample_job PRIVATE ckpt_pipeline ${CMAKE_DL_LIBS})

# The installed tree carries the libraries that differ between distributions, and finds them and
# its CRIU relative to itself.
set_target_properties(ckpt PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/ckpt")
install(TARGETS ckpt RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib/ckpt
        PRE_INCLUDE_REGEXES "^lib(fmt|hwy|uring|xxhash|zstd)" PRE_EXCLUDE_REGEXES ".*")
if(EXISTS "${CKPT_BUNDLED_CRIU}/criu")
  install(DIRECTORY "${CKPT_BUNDLED_CRIU}/" DESTINATION libexec/ckpt/criu USE_SOURCE_PERMISSIONS)
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/libexec/ckpt")
  file(CREATE_LINK "${CKPT_BUNDLED_CRIU}" "${PROJECT_BINARY_DIR}/libexec/ckpt/criu" SYMBOLIC)
endif()
