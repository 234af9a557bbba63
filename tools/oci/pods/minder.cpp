#include "tools/oci/pods/minder.h"

#include <fmt/core.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <thread>

#include "core/base/log.h"
#include "core/container/image.h"
#include "core/format/json_fields.h"
#include "core/os/subprocess.h"
#include "core/policy/supervisor/death_watch.h"
#include "core/policy/supervisor/supervisor.h"
#include "tools/oci/pods/sweep.h"
#include "tools/service/supervision/signal_bell.h"

namespace ckpt {
namespace {

using supervisor::Ending;

// In the bundle: the minder's ProcessId, and the signal that has come as its notice.
constexpr const char* kMinderFile = "ckpt-minder";
constexpr const char* kNoticeFile = "ckpt-notice";
// A controller replaces a pod as soon as it is to go. The kubelet waits 2 minutes for `create`, and
// so this is also all the time that the pods of a group have to meet.
constexpr Duration kPredecessorPatience = std::chrono::seconds(90);
constexpr Duration kStatusPatience = std::chrono::minutes(10);
constexpr Duration kAskingInterval(500);

// Lets the call of `create` wait until its minder has a container, or has failed.
class Verdict {
 public:
  /// In the minder. Only the first counts. False if the call has been given up.
  bool give(const std::optional<Error>& error) {
    if (!is_open()) return true;
    write_all(text_.fd(), text_bytes(service::pack({.error = error})), "a result");
    const UniqueFd bell = std::move(bell_.write_end);
    return ::write(bell.get(), "", 1) == 1;
  }
  bool is_open() const { return static_cast<bool>(bell_.write_end); }
  void leave_to_minder() { bell_.read_end.reset(); }

  void await() {
    bell_.write_end.reset();
    read_up_to(bell_.read_end.get(), 1, "from the container's minder");
    const std::optional<service::Result> result = service::unpack(text_.text());
    if (result && result->error) throw Error(*result->error);
    if (result) return;
    throw Error(Outcome::kUndone, "the container's minder was killed",
                "See dmesg for an out-of-memory kill.", ErrorId::kWorkerKilled);
  }

 private:
  const OutputCapture text_;
  Pipe bell_ = make_pipe();
};

// The container's first process is a child of containerd's shim, and not of the minder.
class KeptContainer final : public supervisor::Ward {
 public:
  KeptContainer(const PodLaunch& launch, Verdict& verdict) : launch_(launch), verdict_(verdict) {}

  // A restore compares the command, with all else.
  std::vector<std::string> command() const override { return {"pod"}; }

  ProcessId start() override {
    launch_.start_cold("there is no job to continue.");
    // Until then, a snapshot would be of runc.
    const ProcessId first = launch_.call.state().process;
    launch_.call.order({"start"});
    return hand_over(first);
  }

  ProcessId adopt(pid_t restored) override {
    return hand_over({restored, status_or_blank(restored).id.start_time});
  }

  void pass_notice() override {
    const auto signal = number_in(launch_.pod.bundle() / kNoticeFile).value_or(SIGTERM);
    send_signal(first_, static_cast<int>(signal));
  }

  int end() override {
    const bool was_stopped = is_viable(first_) || is_saved_for_good_;
    send_signal(first_, SIGKILL);
    if (was_stopped) return kUnknownStatus;
    // Its replacement must go on from the last snapshot, and not take the series for finished.
    if (number_in(launch_.pod.bundle() / kNoticeFile) && launch_.pod.is_replaced_anyway())
      return kUnknownStatus;
    // No successor comes before the kubelet has reported the end, so this holds none up.
    for (const Clock::time_point end = Clock::now() + kStatusPatience;
         Clock::now() < end && launch_.pod.look_up(kStatusPatience);
         std::this_thread::sleep_for(kAskingInterval)) {
      if (const std::optional<int> status = launch_.pod.exit_status()) return *status;
    }
    // The pod has gone. The kernel is not asked first, since a job may also exit with 0 when its
    // node shuts down, and Kubernetes then runs it again.
    const bool has_ended = handle_ && wait_readable(handle_.get(), kStatusPatience);
    return has_ended && supervisor::wait_status_of(first_, handle_.get()) == 0 ? 0 : kUnknownStatus;
  }

  bool was_told_to_end(int status) const override { return status == kUnknownStatus; }

  void note_last_snapshot() { is_saved_for_good_ = true; }

 private:
  static constexpr int kUnknownStatus = 256;  // no process exits with it

  ProcessId hand_over(ProcessId first) {
    handle_ = UniqueFd(static_cast<int>(::syscall(SYS_pidfd_open, first.pid, 0)));
    launch_.streams.give_up();
    replace_text(launch_.pod.bundle() / kMinderFile,
                 to_json_value(status_or_blank(::getpid()).id).dump());
    // containerd would not know of the container, and so would never end it.
    if (!verdict_.give(std::nullopt)) send_signal(first, SIGKILL);
    return first_ = first;
  }

  const PodLaunch& launch_;
  Verdict& verdict_;
  ProcessId first_;
  UniqueFd handle_;  // of `first_`
  bool is_saved_for_good_ = false;
};

supervisor::Plan plan_of(const Pod& pod) {
  const std::string text = pod.wish("every");
  const std::optional<Duration> every = parse_duration(text);
  if (!text.empty() && every.value_or(Duration(0)) < std::chrono::seconds(1)) {
    throw Error(Outcome::kUsage, fmt::format("ckpt/every is \"{:.100}\"", text),
                "Give a duration from 1s to 49d, such as 10m.");
  }
  // A notice comes to the minder alone, so it cannot lag behind the job's end.
  return {.every = every, .expects_notice = false};
}

bool has_predecessor(const Ending& ending) {
  return ending.error &&
         (ending.error->id() == ErrorId::kInUse || ending.error->id() == ErrorId::kJobRunning);
}

Ending keep(const PodLaunch& launch, const std::string& series, supervisor::Plan plan,
            const std::optional<PodGroup>& group, Verdict& verdict) {
  service::Children children;
  service::SignalBell bell(children, SIGTERM, nullptr);
  KeptContainer container(launch, verdict);
  service::HostCrew crew = crew_of_pod(
      children, series, true,
      [&](const service::Verb& verb, const service::Result& result) {
        const auto* save = std::get_if<service::SaveJob>(&verb);
        if (save != nullptr && save->stop && !result.error) container.note_last_snapshot();
        launch.pod.report(verb, result);
      },
      [&](const service::RestoreJob& verb) {
        const auto* seat = std::get_if<Seat>(&verb.site);
        return launch.call.restore(launch.streams, verb.from.address(), verb.members,
                                   seat != nullptr ? std::optional(*seat) : std::nullopt);
      },
      group ? group->rank() : 0);
  for (const Clock::time_point end = Clock::now() + kPredecessorPatience;;) {
    Ending ending = group ? group->supervise(plan, crew, bell, container, end)
                          : supervisor::supervise(plan, crew, bell, container);
    // Kubernetes knows which jobs have finished, so one that it starts again is to run again.
    plan.is_fresh = ending.kind == Ending::Kind::kWasFinished;
    if (plan.is_fresh) continue;
    if (!verdict.is_open() || !has_predecessor(ending) || Clock::now() > end) return ending;
    std::this_thread::sleep_for(kAskingInterval);
  }
}

}  // namespace

void fork_minder(const std::function<void()>& work) {
  const pid_t minder = ::fork();
  if (minder < 0) throw os_error("start the container's minder", errno);
  if (minder > 0) return;
  ::setsid();
  log::if_fails(log::event, work);
  std::_Exit(0);
}

service::HostCrew crew_of_pod(service::Children& children, const std::string& series,
                              bool may_end_job, service::Reporter report,
                              service::Restorer restorer, unsigned rank) {
  const service::SaveJob save{{.stop = may_end_job, .skips_trial = setting("CKPT_NO_TRIAL") == "1"},
                              {},
                              parse_location(series).value()};
  service::Request request{save};
  request.apply_environment();
  return {children, save, request.settings, std::move(report), std::move(restorer), rank};
}

Keeping keeping_of(const PodLaunch& launch) {
  const supervisor::Plan plan = plan_of(launch.pod);
  // Without its index, each pod of a set would take the series of another.
  if (cluster_api::is_set_up() && !launch.pod.is_known())
    throw cluster_api::silence_on("which pod this is");
  // On another node the job would start anew, and back here it would repeat its work.
  if (launch.tenant.is_bound_to_node()) {
    throw Error(Outcome::kRefused,
                "ckpt/continue needs a location that all nodes share, and this namespace has only "
                "the default, which is on each node's own disk",
                "Have the administrator name a bucket, a server or a shared directory in the "
                "chart's value `tenants`.",
                ErrorId::kBadSetting);
  }
  // Its replacement would be refused, and by then the job would be gone.
  const ContainerSpec& spec = launch.pod.spec();
  if (may_lose_changes(spec, std::filesystem::canonical(launch.pod.bundle() / spec.root))) {
    throw Error(Outcome::kRefused,
                "ckpt/continue cannot save what this container writes to its root, since that is "
                "no overlay on this node",
                "Set readOnlyRootFilesystem and write to volumes, or have the administrator give "
                "containerd its overlayfs snapshotter.",
                ErrorId::kBadSetting);
  }
  return {plan, PodGroup::of(launch)};
}

void start_kept(const PodLaunch& launch, const Keeping& keeping) {
  const std::optional<PodGroup>& group = keeping.group;
  const std::string name =
      launch.series_named("continue", group ? PodGroup::kSeriesSuffix : launch.pod.index());
  const std::string series = launch.admit(name);
  note_use(launch.pod, name, launch.pod.owner());
  if (group) PodGroup::add_address_book(launch.pod.bundle());
  Verdict verdict;
  fork_minder([&] {
    verdict.leave_to_minder();
    std::optional<Error> error;
    try {
      error = keep(launch, series, keeping.plan, group, verdict).error;
    } catch (...) {
      error = current_error();
    }
    if (verdict.is_open()) {
      verdict.give(cannot_start_from(
          series, error.value_or(Error(Outcome::kUndone, "its minder was told to end", "",
                                       ErrorId::kInterrupted))));
    } else if (error) {
      launch.pod.warn("NotSaved", in_one_line(*error));
    }
  });
  verdict.await();
}

bool give_notice(const RuncCall& call) {
  if (leading_number(call.signal()).value_or(SIGKILL) == SIGKILL) return false;
  const RuncCall::State state = call.state();
  const std::optional<std::string> text = read_text(state.bundle / kMinderFile);
  if (state.status != "running" || !text) return false;
  const ProcessId minder = try_parse_as<ProcessId>(*text).value_or(ProcessId());
  if (!is_alive(minder)) {
    if (const auto pod = Pod::in_bundle(state.bundle, call.container()))
      pod->warn("NotSaved", "The container's minder has died. See dmesg on its node.");
    return false;
  }
  replace_text(state.bundle / kNoticeFile, call.signal());
  send_signal(minder, SIGTERM);
  return true;
}

}  // namespace ckpt
