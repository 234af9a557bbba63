# A folder uses only those before it.
foreach(folder service ckpt oci)
  add_subdirectory(${folder})
endforeach()
add_executable(ckpt helper/main.cpp)
target_link_libraries(ckpt PRIVATE ckpt_oci)

add_executable(sample_job demo/sample_job.cpp)
target_link_libraries(sample_job PRIVATE ckpt_base ${CMAKE_DL_LIBS})

include(package/install.cmake)
