file(GLOB_RECURSE sources CONFIGURE_DEPENDS ckpt/*.cpp service/*.cpp)
add_executable(ckpt ${sources})
target_link_libraries(ckpt PRIVATE ckpt_job ckpt_io ckpt_transport CLI11::CLI11)

add_executable(sample_job demo/sample_job.cpp)
target_link_libraries(sample_job PRIVATE ckpt_base ${CMAKE_DL_LIBS})

include(package/install.cmake)
