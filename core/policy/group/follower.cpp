// A node other than node 0 does to its part of the job what the leader says.

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/job/group/council.h"
#include "core/policy/group/joining.h"
#include "core/policy/supervisor/rounds.h"

namespace ckpt::group {
namespace {

// One order that takes a while. Memos may come for it before its task has started.
struct Work {
  std::optional<Order> order;  // none for a recovery
  Relay relay;
  std::shared_ptr<RoundLink> link = std::make_shared<RoundLink>();
  std::unique_ptr<supervisor::Task> task;

  bool is(Order::Kind kind) const { return order && order->kind == kind; }
};

class Follower {
 public:
  using Ending = supervisor::Ending;

  Follower(const Node& node, Contact leader) : node_(node), leader_(std::move(leader)) {}

  /// Nothing if the leader has gone before its first order, so that another may yet come.
  std::optional<Ending> run(std::vector<Message> messages) {
    try {
      for (; !ending_; messages = leader_.take()) {
        for (const Message& message : messages) hear(message);
        if (!ending_ && leader_.loss()) {
          if (addresses_.empty() && !has_notice_) return std::nullopt;
          ending_ = {.error = node_lost(addresses_.empty() ? "node 0" : node_name(0, addresses_),
                                        *leader_.loss())};
        }
        if (ending_) break;
        go_on();
        wait();
      }
    } catch (...) {
      ending_ = {.error = current_error()};
    }
    leave();
    return ending_;
  }

 private:
  unsigned rank() const { return node_.membership.application.rank; }

  void wait() {
    std::vector<int> descriptors = deaths_ ? deaths_->descriptors() : std::vector<int>();
    descriptors.push_back(leader_.descriptor());
    if (current_) descriptors.push_back(current_->relay.descriptor());
    const bool has_unsent = current_ && !current_->relay.pipe().flush();
    const std::optional<supervisor::Call> call =
        node_.bell.wait(has_unsent ? Duration(1) : kLookInterval, descriptors);
    if (!call) return;
    if (call->kind == supervisor::Call::Kind::kQuit) {
      ending_ = supervisor::ending_before_job(*call);
    } else {
      has_notice_ = true;
      log::event("notice: node 0 is asked to end the job with a last snapshot");
      leader_.send({.has_notice = true});
    }
  }

  void hear(const Message& message) {
    if (message.order) obey(*message.order, message.operation);
    if (message.farewell) ending_ = ending_of(*message.farewell);
    if (!message.memo) return;
    if (current_ && current_->relay.operation() == message.operation)
      current_->relay.pipe().send(*message.memo);
    if (!next_ || next_->relay.operation() != message.operation) return;
    message.memo->failure ? next_.reset() : next_->relay.pipe().send(*message.memo);
  }

  Ending ending_of(const Farewell& farewell) const {
    Ending ending{farewell.kind, farewell.status};
    if (const std::optional<Blocker>& error = farewell.error) {
      const bool is_of_all =
          error->id == ErrorId::kNodeLost || error->id == ErrorId::kNoLastSnapshot;
      ending.error =
          Error(is_of_all ? Outcome::kDied : Outcome::kUndone,
                (is_of_all ? "" : "node 0: ") + error->message, error->remedy, error->id);
    } else if (farewell.kind == Ending::Kind::kJobEnded) {
      log::event(fmt::format("the series ends: the job has exited with {}", farewell.status));
    } else if (farewell.kind == Ending::Kind::kWasFinished) {
      return supervisor::was_finished();
    } else if (part_ || is_ending_part()) {
      return supervisor::saved_at_notice();
    } else {
      log::event("notice before the job ran: the series stays as it was");
    }
    return ending;
  }

  void obey(const Order& order, std::uint64_t operation) {
    using enum Order::Kind;
    if (!order.addresses.empty()) addresses_ = order.addresses;
    if (order.kind == kStart) {
      log::event("starting the job from nothing");
      deaths_.emplace(part_.emplace(node_.ward.start()));
    } else if (order.kind == kPassNotice) {
      node_.ward.pass_notice();
    } else if (order.kind == kStop) {
      // The worker of a last save is about to end the part itself.
      const bool may_wait = current_ && current_->is(kSaveLast);
      stop_due_ = Clock::now() + (may_wait ? node_.plan.lease_term : Duration(0));
    } else {
      if (current_ && current_->is(kCheckParent)) current_->task->cancel();
      next_.emplace(Work{order, Relay(operation)});
    }
  }

  // Before any memo, so that the leader knows which snapshot was the last to have that process.
  void report_deaths() {
    if (!deaths_) return;
    if (!current_) deaths_->look_if_due();
    const std::vector<std::string> deaths = deaths_->deaths();
    if (!deaths.empty() && is_viable(*part_) && !is_ending_part())
      leader_.send({.death = deaths[0]});
  }

  bool is_ending_part() const { return has_last_ || (current_ && current_->link->has_ended_job()); }

  void go_on() {
    report_deaths();
    if (current_) {
      const std::optional<supervisor::Done> done = current_->task->poll();
      while (const std::optional<Memo> memo = current_->relay.pipe().receive())
        leader_.send({current_->relay.operation(), memo});
      if (done) finish(*std::exchange(current_, std::nullopt), *done);
    }
    const bool has_died = part_ && !is_viable(*part_) && !is_ending_part();
    if (has_died || (stop_due_ && (!current_ || Clock::now() >= *stop_due_))) {
      stop_due_.reset();
      leader_.send({.end = end_part()});
    }
    if (!current_ && part_ && recovery_due_ && Clock::now() >= *recovery_due_) {
      current_.emplace(Work{.relay = Relay(0), .task = node_.crew.recover(*part_)});
    } else if (!current_ && next_) {
      begin(*std::exchange(next_, std::nullopt));
    }
  }

  void begin(Work work) {
    const Seat seat{rank(), addresses_, work.relay.workers_socket(), node_.membership.step_patience,
                    work.order->is_frugal};
    if (work.is(Order::Kind::kRestore)) {
      end_part();
      work.task = node_.crew.restore({work.order->snapshot}, seat);
    } else if (work.is(Order::Kind::kCheckParent)) {
      work.task = node_.crew.check_parent();
    } else if (part_) {
      deaths_->look_before_save();
      const Round round{.writer = {.has_begun = true},
                        .link = work.link,
                        .job = *part_,
                        .checked = std::exchange(checked_, {}),
                        .may_lack_files = node_.plan.may_lack_files,
                        .seat = seat};
      work.task = node_.crew.save(round, work.is(Order::Kind::kSaveLast));
    } else {
      report(work, part_has_ended());
    }
    if (work.task) current_.emplace(std::move(work));
  }

  void finish(const Work& work, const supervisor::Done& done) {
    has_last_ |= work.link->has_ended_job();
    if (work.is(Order::Kind::kCheckParent)) {
      checked_ = done.checked;
      return;
    }
    recovery_due_.reset();
    if (supervisor::leaves_job_paused(done))
      recovery_due_ = Clock::now() + (work.order ? Duration(0) : supervisor::kRecoveryInterval);
    if (!work.order) return;
    if (done.error) {
      // By that the leader knows to try an older snapshot.
      const ErrorId id = done.damaged.empty() ? done.error->id() : ErrorId::kDamaged;
      report(work, Error(Outcome::kUndone, done.error->what(), done.error->remedy(), id));
    } else if (work.is(Order::Kind::kRestore)) {
      deaths_.emplace(part_.emplace(node_.ward.adopt(done.pid))).look_before_save();
    }
  }

  void report(const Work& work, const Error& error) {
    leader_.send({work.relay.operation(), failure_memo(rank(), error)});
  }

  PartEnd end_part() {
    if (!std::exchange(part_, std::nullopt)) return {};
    deaths_.reset();
    // CRIU holds on to a killed part until the worker leaves the step that it waits at.
    if (current_) current_->relay.pipe().send(failure_memo(rank(), part_has_ended()));
    const int status = node_.ward.end();
    return {status, node_.ward.was_told_to_end(status)};
  }

  // A worker that hangs is left behind, and undoes its work if it wakes.
  void leave() {
    if (current_) {
      current_->relay.pipe().send(failure_memo(
          0, ending_->error.value_or(Error(Outcome::kUndone, "the series has ended",
                                           "Nothing is needed.", ErrorId::kInterrupted))));
      if (current_->is(Order::Kind::kRestore)) current_->task->cancel();
    }
    end_part();
    for (const Clock::time_point end = Clock::now() + node_.plan.lease_term;
         current_ && Clock::now() < end; node_.bell.wait(kPollInterval, {})) {
      if (const std::optional<supervisor::Done> done = current_->task->poll())
        finish(*std::exchange(current_, std::nullopt), *done);
    }
    end_part();
  }

  const Node& node_;
  Contact leader_;
  std::vector<std::string> addresses_;
  std::optional<Ending> ending_;
  bool has_notice_ = false;

  std::optional<Work> current_;
  std::optional<Work> next_;
  CheckedParts checked_;

  std::optional<ProcessId> part_;  // until it has been ended
  std::optional<supervisor::DeathWatch> deaths_;
  bool has_last_ = false;
  std::optional<Clock::time_point> stop_due_;
  std::optional<Clock::time_point> recovery_due_;
};

}  // namespace

supervisor::Ending follow(const Node& node) {
  log::event(fmt::format("node {} looks for node 0", node.membership.application.rank));
  for (const Clock::time_point deadline = Clock::now() + node.membership.join_patience;;) {
    std::variant<Joined, supervisor::Ending> outcome = join(node, deadline);
    auto* joined = std::get_if<Joined>(&outcome);
    if (joined == nullptr) return std::get<supervisor::Ending>(outcome);
    if (auto ending = Follower(node, std::move(joined->leader)).run(std::move(joined->messages)))
      return *ending;
  }
}

}  // namespace ckpt::group
