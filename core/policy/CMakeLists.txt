add_subdirectory(arbiter)
