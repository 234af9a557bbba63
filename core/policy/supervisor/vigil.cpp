#include "core/policy/supervisor/vigil.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/log.h"
#include "core/base/scope_exit.h"

namespace ckpt::supervisor {
namespace {

// For the end of a job that is not our child.
constexpr Duration kTick(100);

}  // namespace

void Vigil::watch(ProcessId job, std::optional<std::uint64_t> newest) {
  job_ = job;
  deaths_.emplace(job);
  newest_ = newest;
  if (newest) deaths_->look_before_save();
  writer_.job = Claim::of(job);
  if (writer_.has_begun) renewal_due_ = Clock::now();
}

bool Vigil::has_news() const { return call_ || ousting_ || (job_ && !is_viable(*job_)); }

void Vigil::rest(Clock::time_point end) {
  do {
    if (!has_news()) pump(end);
  } while (!has_news() && Clock::now() < end);
}

void Vigil::listen(Duration patience) {
  const Clock::time_point end = Clock::now() + patience;
  do {
    if (!call_) pump(end);
  } while (!call_ && Clock::now() < end);
}

Done Vigil::await(Task& task, const std::function<void()>& meanwhile) {
  for (;; pump(Clock::time_point::max())) {
    if (std::optional<Done> done = task.poll()) {
      note_error(done->error);
      return std::move(*done);
    }
    if (meanwhile) meanwhile();
  }
}

Done Vigil::await_unless_news(Task& task) {
  return await(task, [&] {
    if (has_news()) task.cancel();
  });
}

Done Vigil::await_round(const Round& round, bool is_last,
                        const std::function<void(Task&)>& meanwhile) {
  note_deaths();
  deaths_->look_before_save();
  Round current = round;
  current.writer = writer_;
  const std::unique_ptr<Task> task = crew_.save(current, is_last);
  round_ = round.link.get();
  const ScopeExit forget([this] { round_ = nullptr; });
  // It renews the lease itself.
  renewal_due_ = std::max(renewal_due_, Clock::now() + writer_.term / 8);
  Done done = await(*task, [&] { meanwhile(*task); });
  if (done.snapshot) {
    newest_ = done.snapshot;
    writer_.has_begun = true;
  }
  if (std::exchange(has_death_after_capture_, false)) pin_newest();
  return done;
}

Done Vigil::close(const Closing& closing) {
  renewal_due_ = Clock::time_point::max();
  if (renewal_) renewal_->cancel();
  job_.reset();
  deaths_.reset();
  // A renewal that came after the closing would take the lease back.
  while (renewal_) pump(Clock::time_point::max());
  return await(*crew_.tend(writer_, closing));
}

void Vigil::pump(Clock::time_point end) {
  if (deaths_ && round_ == nullptr) deaths_->look_if_due();
  const Clock::time_point now = Clock::now();
  const Duration patience = std::chrono::ceil<Duration>(std::clamp(end, now, now + kTick) - now);
  const std::optional<Call> call =
      bell_.wait(patience, deaths_ ? deaths_->descriptors() : std::vector<int>());
  if (call && call->kind == Call::Kind::kDeath) {
    note_death(call->death);
  } else if (call && !call_) {
    call_ = call;
    called_at_ = Clock::now();
  }
  note_deaths();
  renew_lease();
}

void Vigil::renew_lease() {
  if (renewal_) {
    const std::optional<Done> done = renewal_->poll();
    if (!done) return;
    renewal_.reset();
    note_error(done->error);
    const bool has_failed = done->error && !ousting_ && done->error->id() != ErrorId::kInterrupted;
    if (has_failed && !is_renewal_failing_ && writer_.has_begun)
      log::warning(fmt::format("the lease is not being renewed: {}", done->error->what()),
                   done->error->remedy());
    is_renewal_failing_ = has_failed;
  }
  if (ousting_ || Clock::now() < renewal_due_) return;
  renewal_due_ = Clock::now() + writer_.term / 4;
  renewal_ = crew_.tend(writer_, Renewal());
}

void Vigil::note_deaths() {
  if (!deaths_) return;
  const std::vector<std::string> deaths = deaths_->deaths();
  if (!deaths.empty()) note_death(deaths[0]);
}

void Vigil::note_death(const std::string& death) {
  // A job that ends takes its processes along.
  if (!job_ || !is_viable(*job_) || (round_ != nullptr && round_->has_ended_job())) return;
  last_death_ = death;
  if (round_ != nullptr && !round_->report_death()) {
    has_death_after_capture_ = true;
  } else {
    pin_newest();
  }
}

void Vigil::pin_newest() {
  if (!newest_ || std::ranges::count(writer_.pins, *newest_) > 0 || !is_viable(*job_)) return;
  log::warning(fmt::format("{}, so snapshot {} stays, which is the last from before that",
                           last_death_, *newest_),
               "If the job cannot do without that process, delete the later snapshots, and "
               "continue it from that one.");
  // The record keeps only the first and the latest.
  writer_.pins.resize(std::min<std::size_t>(writer_.pins.size(), 1));
  writer_.pins.push_back(*newest_);
  renewal_due_ = Clock::now();
}

void Vigil::note_error(const std::optional<Error>& error) {
  if (error && error->id() == ErrorId::kLeaseLost) ousting_ = error;
}

}  // namespace ckpt::supervisor
