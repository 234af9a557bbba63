add_subdirectory(arbiter)
add_subdirectory(supervisor)
add_subdirectory(group)
