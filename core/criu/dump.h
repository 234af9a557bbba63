#pragma once

#include "core/pipeline/chunk_store.h"
#include "core/criu/run.h"

namespace ckpt {

/// Dumps a process tree with CRIU into a ChunkStore. CRIU never ends the job: however this object
/// goes away, the job is let go and runs on.
class CriuDump {
 public:
  struct Subject {
    pid_t root = 0;

    bool keeps_connections = false;
    std::vector<Attachment> attachments;
  };

  /// Starts CRIU, which gets ready in the background and does not touch the job before capture().
  CriuDump(const CriuProgram& program, const Path& directory, const Subject& subject,
           Pipeline& pipeline);

  ~CriuDump();

  pid_t criu_pid() { return criu_.process().pid(); }

  /// Throws if CRIU cannot run on this host.
  void wait_until_ready();
  /// Freezes the job and stores CRIU's files as new streams at the end of `streams`. Returns once
  /// every byte is copied out of the job, which stays frozen.
  void capture(ChunkStore& store, std::vector<StreamInfo>& streams);
  /// Thaws the job, and waits for CRIU to end.
  void release();

 private:
  Pipeline& pipeline_;
  CriuRun criu_;
  bool ready_ = false;
};

}  // namespace ckpt
