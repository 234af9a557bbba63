# Chunks and their stages. Nothing here knows of CUDA, CRIU or sockets.
add_library(ckpt_pipeline STATIC
  base/error.cpp base/file.cpp base/log.cpp base/mapping.cpp base/units.cpp base/wait.cpp
  format/extent.cpp format/hash.cpp format/hash_avx2.cpp format/index.cpp format/manifest.cpp
  format/record.cpp
  codec/chunk_codec.cpp codec/layout_guess.cpp codec/planes.cpp
  pipeline/buffer_pool.cpp pipeline/chunk_store.cpp pipeline/compression_governor.cpp
  pipeline/monitor.cpp pipeline/pipeline.cpp pipeline/place.cpp
  pipeline/stream_loader.cpp pipeline/trace.cpp pipeline/verify.cpp pipeline/worker_pool.cpp)
target_link_libraries(ckpt_pipeline
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE PkgConfig::zstd PkgConfig::xxhash PkgConfig::hwy)
set_source_files_properties(format/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-O3")

# The agent runs inside other people's programs, so it may depend on libc alone.
add_library(ckpt_agent_parts STATIC
  agent/copy_kernel.cpp agent/copy_team.cpp agent/import_patch.cpp agent/ram_store.cpp
  agent/ring_client.cpp)
add_library(ckpt_agent MODULE agent/agent.cpp)
target_link_libraries(ckpt_agent PRIVATE ckpt_agent_parts)
foreach(target ckpt_agent_parts ckpt_agent)
  target_compile_options(${target} PRIVATE -fno-exceptions -fno-rtti)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endforeach()
target_link_options(ckpt_agent PRIVATE -s -static-libgcc
  "LINKER:--as-needed,--hash-style=gnu,-z,now,-z,nodelete,-z,noexecstack")

add_library(ckpt_process STATIC
  process/attachments.cpp process/criu.cpp process/criu_dump.cpp process/criu_files.cpp
  process/criu_pages.cpp process/criu_restore.cpp process/criu_session.cpp process/criu_tcp.cpp
  process/host.cpp process/job_files.cpp process/lingering.cpp process/listeners.cpp
  process/memory_filler.cpp process/namespaces.cpp process/procfs.cpp process/reattachment.cpp
  process/remote_call.cpp process/remote_memory.cpp process/shared_files.cpp process/sockets.cpp
  process/state_directory.cpp process/subprocess.cpp process/tracee.cpp process/unix_socket.cpp)
target_link_libraries(ckpt_process PUBLIC ckpt_pipeline)

add_library(ckpt_ring STATIC gpu/ring_transfer.cpp)
target_link_libraries(ckpt_ring PUBLIC ckpt_pipeline)

add_library(ckpt_job STATIC
  gpu/agent_library.cpp gpu/agent_link.cpp gpu/device_users.cpp gpu/driver.cpp gpu/gpu_job.cpp
  gpu/gpu_map.cpp gpu/imported_memory.cpp gpu/inventory.cpp gpu/self_test.cpp gpu/sharing.cpp
  job/arrival.cpp job/blockers.cpp job/capture.cpp job/check.cpp job/context.cpp
  job/destination.cpp job/dumpable.cpp job/frozen_job.cpp job/halt.cpp job/hand_over.cpp
  job/journal.cpp job/migrate.cpp job/pause.cpp job/placement.cpp job/recover.cpp job/restore.cpp
  job/save.cpp job/shipment.cpp job/single_step.cpp job/status.cpp job/survey.cpp job/suspend.cpp
  job/way_back.cpp)
target_link_libraries(ckpt_job PUBLIC ckpt_process ckpt_ring ${CMAKE_DL_LIBS})
set(agent_file "${CMAKE_CURRENT_BINARY_DIR}/libckpt_agent.so")
set_source_files_properties(gpu/agent_library.cpp PROPERTIES
  COMPILE_DEFINITIONS CKPT_AGENT_FILE="${agent_file}" OBJECT_DEPENDS "${agent_file}")
add_dependencies(ckpt_job ckpt_agent)
