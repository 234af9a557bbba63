#pragma once

#include "core/policy/supervisor/death_watch.h"
#include "core/policy/supervisor/surroundings.h"

namespace ckpt::supervisor {

/// Does a supervisor's waiting, and meanwhile all that cannot wait: it renews the lease, takes
/// calls, and pins the last snapshot from before a process of the job died.
class Vigil {
 public:
  /// Keeps the references.
  Vigil(Crew& crew, Bell& bell, Writer writer)
      : crew_(crew), bell_(bell), writer_(std::move(writer)) {}

  const Writer& writer() const { return writer_; }
  void note_predecessor(const std::string& writer) { writer_.predecessor = writer; }
  /// The series' record names this writer by now.
  void note_beginning() { writer_.has_begun = true; }
  /// From now on. `newest` is the snapshot that the job has come from.
  void watch(ProcessId job, std::optional<std::uint64_t> newest);
  /// The job's newest snapshot, as far as this writer knows it.
  std::optional<std::uint64_t> newest() const { return newest_; }

  /// The first that has not been dealt with.
  const std::optional<Call>& call() const { return call_; }
  Clock::time_point called_at() const { return called_at_; }
  void forget_call() { call_.reset(); }
  /// Why the writer must not go on, once another has taken over.
  const std::optional<Error>& ousting() const { return ousting_; }
  /// Whether there is a call or an ousting, or the job has ended.
  bool has_news() const;

  /// Until `end`, or until there is news.
  void rest(Clock::time_point end);
  /// Until there is a call, for `patience` at most.
  void listen(Duration patience);
  /// Waits for the end of `task`, and calls `meanwhile` at each wake.
  Done await(Task& task, const std::function<void()>& meanwhile = nullptr);
  /// The same, but news cancels it.
  Done await_unless_news(Task& task);
  /// The same for a save, whose snapshot may be from before a death or from after it.
  Done await_round(const Round& round, bool is_last, const std::function<void(Task&)>& meanwhile);
  /// If that is due. For one who waits in another way, and calls this every so often.
  void renew_lease();
  /// Stops renewing the lease, and gives it up.
  Done close(const Closing& closing);

 private:
  void pump(Clock::time_point end);
  void note_deaths();
  void note_death(const std::string& death);
  void pin_newest();
  void note_error(const std::optional<Error>& error);

  Crew& crew_;
  Bell& bell_;
  Writer writer_;
  std::optional<Call> call_;
  Clock::time_point called_at_;
  std::optional<Error> ousting_;

  std::unique_ptr<Task> renewal_;
  Clock::time_point renewal_due_ = Clock::now() + writer_.term / 4;
  bool is_renewal_failing_ = false;

  std::optional<ProcessId> job_;
  std::optional<DeathWatch> deaths_;
  std::optional<std::uint64_t> newest_;
  std::string last_death_;
  RoundLink* round_ = nullptr;  // while one is under way
  bool has_death_after_capture_ = false;
};

}  // namespace ckpt::supervisor
