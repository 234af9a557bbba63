// Node 0 shows the whole job to a supervisor as if it were one part.

#include <fmt/ranges.h>

#include <deque>

#include "core/base/log.h"
#include "core/policy/group/roster.h"

namespace ckpt::group {
namespace {

using supervisor::Call;
using supervisor::Done;
using supervisor::Ending;
using supervisor::Task;

// Launchers have options for where the job's nodes meet, which differ from start to start.
std::vector<std::string> without_placement(std::vector<std::string> command) {
  constexpr std::array<std::string_view, 9> kOptions = {
      "--master-addr",    "--master-port",       "--rdzv-endpoint",
      "--rdzv-id",        "--local-addr",        "--main-process-ip",
      "--dist-init-addr", "--main-process-port", "--data-parallel-address"};
  for (auto word = command.begin(); word != command.end(); ++word) {
    std::string name = word->substr(0, word->find('='));
    std::ranges::replace(name, '_', '-');
    if (std::ranges::count(kOptions, name) == 0) continue;
    const bool has_value = name.size() < word->size();
    word->resize(name.size());
    if (!has_value && word + 1 != command.end()) (word + 1)->clear();
  }
  return command;
}

Farewell farewell_for(const Ending& ending) {
  if (ending.kind == Ending::Kind::kQuit) {
    return {.error = Blocker{0, "it was told to end", "Start the job again on all its nodes.",
                             ErrorId::kInterrupted}};
  }
  return {ending.kind, ending.status,
          ending.error ? std::optional(ending.error->as_blocker()) : std::nullopt};
}

// A task of this node's own, and what is to follow it.
class Sequel final : public Task {
 public:
  /// Is asked at each poll once the task is done, until it gives a result. It may start another.
  using Then = std::function<std::optional<Done>(Sequel& self, const Done& done)>;

  Sequel(std::unique_ptr<Task> task, Then then) : task_(std::move(task)), then_(std::move(then)) {}

  std::optional<Done> poll() override {
    if (!done_) done_ = task_->poll();
    return done_ ? then_(*this, Done(*done_)) : std::nullopt;
  }
  void cancel() override {
    is_cancelled_ = true;
    if (!done_) task_->cancel();
  }

  bool is_cancelled() const { return is_cancelled_; }
  void go_on_with(std::unique_ptr<Task> task) {
    task_ = std::move(task);
    done_.reset();
  }

 private:
  std::unique_ptr<Task> task_;
  const Then then_;
  std::optional<Done> done_;
  bool is_cancelled_ = false;
};

class Leader final : public supervisor::Crew, public supervisor::Ward, public supervisor::Bell {
 public:
  explicit Leader(const Node& node) : node_(node), roster_(node) {}

  Ending run() {
    supervisor::Plan plan = node_.plan;
    plan.invitation = roster_.invitation();
    Ending ending;
    try {
      ending = supervisor::supervise(plan, *this, *this, *this);
    } catch (...) {
      ending.error = current_error();
    }
    const bool is_cut_short =
        ending.kind == Ending::Kind::kJobEnded || ending.kind == Ending::Kind::kFailed;
    if (roster_.loss() && is_cut_short) ending = {.error = roster_.loss()};
    if (was_notice_too_late_ && ending.kind == Ending::Kind::kJobEnded) {
      ending = {.kind = Ending::Kind::kNoLastSnapshot,
                .error = Error(
                    Outcome::kDied,
                    "there is no last snapshot: the part of node 0 had ended before the notice",
                    "Start the job again, and it goes on from its newest snapshot.",
                    ErrorId::kNoLastSnapshot)};
    }
    roster_.say_farewell(farewell_for(ending));
    return ending;
  }

 private:
  std::unique_ptr<Task> tend(const Writer& writer, const Tending& tending) override {
    std::unique_ptr<Task> task = node_.crew.tend(writer, tending);
    if (!std::holds_alternative<Opening>(tending)) return task;
    return std::make_unique<Sequel>(std::move(task), std::bind_front(&Leader::meet, this));
  }

  // The others have checked theirs before they joined.
  std::unique_ptr<Task> check_host() override { return node_.crew.check_host(); }

  std::unique_ptr<Task> save(const Round& round, bool is_last) override {
    has_passed_notice_ = false;
    Round joint = round;
    joint.seat = begin(
        {.kind = is_last ? Order::Kind::kSaveLast : Order::Kind::kSave, .is_frugal = is_frugal_});
    return std::make_unique<Sequel>(node_.crew.save(joint, is_last),
                                    [this](Sequel& /*self*/, const Done& done) {
                                      finish(done);
                                      return done;
                                    });
  }

  std::unique_ptr<Task> check_parent() override {
    roster_.send_to_all({.order = Order{Order::Kind::kCheckParent}});
    return node_.crew.check_parent();
  }

  std::unique_ptr<Task> recover(ProcessId job) override { return node_.crew.recover(job); }

  // If any node's part is damaged, all go back to the same older snapshot.
  std::unique_ptr<Task> restore(const std::vector<std::uint64_t>& snapshots,
                                const std::optional<Seat>& /*seat*/) override {
    const auto start = [this](std::uint64_t snapshot) {
      return node_.crew.restore({snapshot},
                                begin({Order::Kind::kRestore, roster_.addresses(), snapshot}));
    };
    auto then = [=, this, damaged = std::vector<std::uint64_t>()](
                    Sequel& self, Done done) mutable -> std::optional<Done> {
      finish(done);
      const bool is_damaged = !done.damaged.empty();
      if (is_damaged) damaged.push_back(done.damaged[0]);
      if (!done.error) note_restore();
      if (is_damaged && damaged.size() < snapshots.size() && !self.is_cancelled()) {
        self.go_on_with(start(snapshots[damaged.size()]));
        return std::nullopt;
      }
      done.damaged = damaged;
      return done;
    };
    return std::make_unique<Sequel>(start(snapshots.at(0)), then);
  }

  std::vector<std::string> command() const override {
    return without_placement(node_.ward.command());
  }

  ProcessId start() override {
    roster_.send_to_all({.order = Order{Order::Kind::kStart, roster_.addresses()}});
    return own_part_.emplace(node_.ward.start());
  }

  ProcessId adopt(pid_t restored) override { return own_part_.emplace(node_.ward.adopt(restored)); }

  void pass_notice() override {
    has_passed_notice_ = true;
    has_had_notice_ = false;
    roster_.send_to_all({.order = Order{Order::Kind::kPassNotice}});
    node_.ward.pass_notice();
  }

  // A part that fails may have done so because another node is lost, which takes a while to show.
  void await_other_parts(const std::function<void()>& meanwhile) override {
    bool must_stop = own_part_ && is_viable(*own_part_);
    end_own_part();
    for (bool has_ordered = false; !roster_.have_all_ended(); meanwhile()) {
      if ((must_stop || is_doomed()) && !std::exchange(has_ordered, true))
        roster_.send_to_all({.order = Order{Order::Kind::kStop}});
      const std::optional<Call> call = wait(kLookInterval, {});
      if (call && call->kind != Call::Kind::kDeath && !has_ordered)
        must_stop = was_told_ = was_notice_too_late_ = true;
    }
  }

  int end() override {
    await_other_parts([] {});
    return status_;
  }

  bool was_told_to_end(int /*status*/) const override { return was_told_ || roster_.loss(); }

  std::optional<Call> wait(Duration patience, const std::vector<int>& descriptors) override {
    std::vector<int> all = roster_.descriptors();
    all.insert(all.end(), descriptors.begin(), descriptors.end());
    if (relay_) all.push_back(relay_->descriptor());
    if (!calls_.empty() || (relay_ && !relay_->pipe().flush())) patience = Duration(1);
    const std::optional<Call> call = node_.bell.wait(std::min(patience, kLookInterval), all);
    serve();
    if (call) calls_.push_back(*call);
    if (calls_.empty()) return std::nullopt;
    Call first = std::move(calls_.front());
    calls_.pop_front();
    return first;
  }

  // Follows the opening of the series, which has put the invitation there.
  std::optional<Done> meet(Sequel& task, Done opened) {
    if (opened.error || opened.prospects.is_finished) return opened;
    const std::vector<unsigned> missing = roster_.missing();
    if (!meeting_end_) {
      log::event(fmt::format("node 0 waits for the other {} at port {} of {}",
                             roster_.addresses().size() - 1, roster_.invitation().port,
                             roster_.invitation().address));
      meeting_end_ = Clock::now() + node_.membership.join_patience;
    }
    if (missing.empty()) {
      roster_.close();
      return opened;
    }
    if (!task.is_cancelled() && Clock::now() < *meeting_end_) return std::nullopt;
    opened.error = Error(
        Outcome::kUndone, fmt::format("these nodes have not joined: {}", fmt::join(missing, ", ")),
        "See their logs. All need the same --to, and must reach node 0's --node-address. If they "
        "only start late, raise --join-timeout.",
        ErrorId::kNodeSilent);
    return opened;
  }

  Seat begin(const Order& order) {
    relay_.emplace(++operations_);
    failure_.reset();
    roster_.send_to_all({.operation = operations_, .order = order});
    return {0, roster_.addresses(), relay_->workers_socket(), node_.membership.step_patience,
            is_frugal_};
  }

  // The others do not hold the leader up: one that is still at work gets its next order later.
  void finish(const Done& done) {
    pass_on_memos();
    if (done.error) fail(failure_memo(0, *done.error));
    relay_.reset();
  }

  // No worker is cancelled for this, since a signal would also end a rollback that it has begun.
  void fail(const Memo& memo) {
    if (!relay_ || failure_) return;
    failure_ = memo;
    is_frugal_ |= memo.failure->id == ErrorId::kMemoryRanShort;
    relay_->pipe().send(memo);
    roster_.send_to_all({.operation = operations_, .memo = memo});
  }

  void note_restore() {
    restore_operation_ = operations_;
    if (failure_) roster_.note_loss(failure_->rank, failure_->failure->message);
  }

  void pass_on_memos() {
    while (std::optional<Memo> memo = relay_ ? relay_->pipe().receive() : std::nullopt)
      memo->failure ? fail(*memo) : roster_.send(memo->rank, {operations_, memo});
  }

  void serve() {
    for (auto& [rank, message] : roster_.listen()) {
      if (message.memo && relay_ && message.operation == operations_) {
        message.memo->rank = rank;
        message.memo->failure ? fail(*message.memo) : relay_->pipe().send(*message.memo);
      }
      // The other parts may be running by now, and would wait for that one for ever.
      if (message.memo && message.memo->failure && message.operation == restore_operation_)
        roster_.note_loss(rank, message.memo->failure->message);
      if (message.has_notice && !std::exchange(has_had_notice_, true)) {
        log::event(fmt::format("node {} has had a notice", rank));
        calls_.push_back({Call::Kind::kNotice});
      }
      if (message.death) {
        calls_.push_back({.kind = Call::Kind::kDeath,
                          .death = fmt::format("on node {}, {}", rank, *message.death)});
      }
      if (message.end) note_end(rank, *message.end);
    }
    pass_on_memos();
    if (roster_.loss()) fail(failure_memo(0, *roster_.loss()));
    if (is_doomed()) end_own_part();
  }

  void note_end(unsigned rank, const PartEnd& end) {
    was_told_ |= end.was_told;
    if (end.status == 0 || status_ != 0) return;
    status_ = end.status;
    if (rank != 0) log::event(fmt::format("the part of node {} has exited with {}", rank, status_));
  }

  // After a notice, each part is to end in its own way.
  bool is_doomed() const { return roster_.loss() || (status_ != 0 && !has_passed_notice_); }

  void end_own_part() {
    if (!std::exchange(own_part_, std::nullopt)) return;
    // CRIU holds on to a killed part until the worker leaves the step that it waits at.
    fail(failure_memo(0, part_has_ended()));
    const int status = node_.ward.end();
    note_end(0, {status, node_.ward.was_told_to_end(status)});
  }

  const Node node_;
  Roster roster_;
  std::optional<Clock::time_point> meeting_end_;

  std::uint64_t operations_ = 0;
  std::optional<Relay> relay_;   // of the last of those, while this node works on it
  std::optional<Memo> failure_;  // the first in that one
  std::optional<std::uint64_t> restore_operation_;  // in which this node's part was restored
  bool is_frugal_ = false;

  bool has_had_notice_ = false;  // from another node
  std::deque<Call> calls_;
  bool was_notice_too_late_ = false;
  bool has_passed_notice_ = false;

  std::optional<ProcessId> own_part_;  // until it has been ended
  int status_ = 0;                     // of the first part that has failed
  bool was_told_ = false;
};

}  // namespace

Ending lead(const Node& node) { return Leader(node).run(); }

}  // namespace ckpt::group
