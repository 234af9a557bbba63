add_library(ckpt_io STATIC
  directory_reader.cpp directory_writer.cpp io_queue.cpp layout.cpp local_storage.cpp memory_view.cpp pack_io.cpp
  parent_chunks.cpp pipe_place.cpp salvage.cpp uring_queue.cpp)
target_link_libraries(ckpt_io PUBLIC ckpt_pipeline PRIVATE PkgConfig::uring)
