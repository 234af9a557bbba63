#pragma once

#include <functional>
#include <map>

#include "core/pipeline/stream_loader.h"
#include "core/process/attachments.h"
#include "core/process/criu.h"
#include "core/process/thread_group.h"

namespace ckpt {

/// Rebuilds a snapshot's process tree with CRIU, and leaves it stopped. CRIU gets no byte that has
/// not passed its check. The caller must be a subreaper with no other children: until run() has
/// succeeded, destroying this kills and reaps them all.
class CriuRestore {
 public:
  /// Starts CRIU, and starts to read its files.
  CriuRestore(const CriuProgram& program, const Path& directory, Pipeline& pipeline,
              Snapshot& snapshot, const Reattachment& attachments);
  ~CriuRestore();

  pid_t criu_pid() { return criu_.process().pid(); }

  /// Calls `on_built` when the processes exist; if it throws, or we die before then, CRIU takes
  /// them down again.
  void run(const std::function<void()>& on_built);

 private:
  struct File {
    std::uint32_t stream = 0;
    std::vector<std::byte> content;        // a small file, whole
    std::unique_ptr<StreamLoader> loader;  // a big one that is being read ahead
  };

  void load_small_files();
  std::unique_ptr<StreamLoader> start_loading(std::uint32_t stream);
  void serve(const std::string& name);

  Pipeline& pipeline_;
  Snapshot& snapshot_;
  std::map<std::string, File> files_;
  CriuRun criu_;
  bool succeeded_ = false;
  ThreadGroup writers_;
};

}  // namespace ckpt
