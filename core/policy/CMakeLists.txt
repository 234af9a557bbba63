add_subdirectory(arbiter)
add_subdirectory(supervisor)
