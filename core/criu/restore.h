#pragma once

#include <functional>
#include <map>

#include "core/pipeline/stream_loader.h"
#include "core/criu/run.h"
#include "core/criu/pages.h"
#include "core/process/reattachment.h"
#include "core/base/thread_group.h"

namespace ckpt {

/// Rebuilds a snapshot's process tree with CRIU, and leaves it stopped. CRIU gets no byte that has
/// not passed its check. The caller must be a subreaper with no other children: until run() has
/// succeeded, destroying this kills and reaps them all.
class CriuRestore {
 public:
  /// Starts CRIU, and starts to read its files.
  CriuRestore(const CriuProgram& program, const Path& directory, Pipeline& pipeline,
              Snapshot& snapshot, const Namespaces& namespaces, const Reattachment& attachments,
              std::size_t read_ahead_bytes);

  pid_t criu_pid() { return criu_.process().pid(); }

  /// Calls `on_built` when the processes exist and have their memory; if it throws, or we die
  /// before then, CRIU takes them down again.
  void run(const std::function<void(const PidMap&)>& on_built);

 private:
  // A member, so that it also runs if the constructor throws.
  struct Teardown {
    ~Teardown();

    CriuRun& criu;
    bool dismissed = false;
  };

  struct Filling {
    std::vector<PageRun>* runs = nullptr;
    std::uint32_t stream = 0;
    std::unique_ptr<StreamLoader> loader;  // if it is being read ahead
  };

  std::vector<Piece> pieces_of(std::uint32_t stream) const;
  std::unique_ptr<StreamLoader> start_loading(std::uint32_t stream,
                                              const std::vector<PageRun>& runs,
                                              std::size_t window_bytes) const;
  void load_small_files();
  void plan_filling(std::size_t read_ahead_bytes);
  void fill_pages(const PidMap& pids);
  void serve(const std::string& name);
  void send_big_file(int pipe, const std::string& name) const;

  Pipeline& pipeline_;
  Snapshot& snapshot_;
  std::map<std::string, std::uint32_t> streams_;
  CriuFiles small_files_;
  MemoryPlan plan_;
  std::vector<Filling> fillings_;
  CriuRun criu_;
  TaskGroup warming_;
  ThreadGroup writers_;
  Teardown teardown_{criu_};  // last, since the writers end only when their readers have
};

}  // namespace ckpt
