#pragma once

#include <optional>

#include "core/tracker/session/sampler.h"

namespace ckpt::tracker {

/// Carries out the commands of protocol.h for one session, on its thread.
class Commands {
 public:
  struct Exchange {
    const Request& request;
    std::vector<Descriptor> received;
    Reply reply;
    std::vector<Descriptor> to_send;
  };

  Commands(Tracker& tracker, int socket)
      : tracker_(tracker), survey_(tracker.survey), socket_(socket) {}
  Commands(const Commands&) = delete;
  Commands& operator=(const Commands&) = delete;
  /// Frees the ring and the shadows. If the job runs, also what it no longer needs.
  ~Commands();

  Failure carry_out(Exchange& exchange);

 private:
  bool allows(const Exchange& exchange) const;
  Failure pause(const Request& request);
  Failure take_survey(Reply& reply);
  Failure describe(Reply& reply) const;
  Failure code(const Request& request, Reply& reply);
  Failure export_memory(Exchange& exchange);
  Failure release(const Request& request, Reply& reply);
  Failure take_back(const Exchange& exchange);
  Failure take_chunks(const Exchange& exchange);
  Failure recreate();
  Failure verify(Reply& reply);
  void free_ram();
  Failure detach();
  void list_next_loans(Reply& reply);
  Failure lend(Exchange& exchange);
  Failure attach(const Exchange& exchange);

  Tracker& tracker_;
  Survey& survey_;
  const int socket_;
  WorkWatch work_{tracker_};
  std::bitset<kGpusMax> retained_;  // the contexts that have shadows
  std::optional<PinnedMemory> ring_;
  std::map<std::uint32_t, ImportedMemory> shadows_;  // by allocation
  std::vector<bool> is_recreated_;                   // by allocation, for kTakeChunks
  std::optional<Sampler> sampler_;
  std::optional<Queues> queues_{tracker_.gpus};
};

}  // namespace ckpt::tracker
