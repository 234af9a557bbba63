# A folder uses only those before it.
foreach(folder base format codec pipeline store encryption os probe criu resources container gpu agent reaper tracker engine job policy)
  add_subdirectory(${folder})
endforeach()
