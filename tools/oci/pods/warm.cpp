#include "tools/oci/pods/warm.h"

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "core/base/log.h"
#include "core/container/image.h"
#include "core/container/variables.h"
#include "core/os/host.h"
#include "core/policy/supervisor/supervisor.h"
#include "tools/oci/gpus.h"
#include "tools/oci/pods/minder.h"
#include "tools/oci/pods/sweep.h"
#include "tools/service/supervision/signal_bell.h"

namespace ckpt {
namespace {

constexpr Duration kReadinessInterval = std::chrono::seconds(1);
constexpr Duration kRetryInterval = std::chrono::seconds(5);
constexpr int kWarmTriesMax = 3;

// Pods that differ get a series each, so that none replaces the snapshot of another. The restore
// still compares all that it can.
std::string likeness_of(const Pod& pod) {
  std::vector<KeyValue> terms = pod.spec().terms;
  std::ranges::move(variable_terms_of(pod.spec()), std::back_inserter(terms));
  Monitor monitor(false);
  Pipeline pipeline(monitor, usable_cores(::getpid()));
  if (const auto image = image_term_of(pipeline, pod.bundle() / "rootfs")) terms.push_back(*image);
  // A rollout may change only what is in a volume, which the program has read and closed.
  std::vector<std::string> words = {pod.label("pod-template-hash"),
                                    pod.label("controller-revision-hash"),
                                    read_text("/sys/module/nvidia/version").value_or("")};
  // NVIDIA's older hook leaves its GPUs out of the spec, so the host's first always counts.
  const std::vector<NodeGpu> gpus = node_gpus(pod.spec());
  if (!gpus.empty()) words.push_back(gpus[0].model);
  for (const NodeGpu& gpu : gpus) {
    if (gpu.is_in_spec) words.push_back(gpu.model);
  }
  for (const KeyValue& term : terms) words.insert(words.end(), {term.key, term.value});
  return digest_of_command(words);
}

// A new snapshot would help with these, and not with a full GPU or a bucket that is out of reach.
bool is_unfit(const Error& error) {
  constexpr std::array kIds = {
      ErrorId::kDamaged,        ErrorId::kContainerMismatch, ErrorId::kDriverMismatch,
      ErrorId::kGpuMismatch,    ErrorId::kCpuMismatch,       ErrorId::kFileChanged,
      ErrorId::kFileUnverified, ErrorId::kFileMissing,       ErrorId::kVersionMismatch,
      ErrorId::kWrongKey,       ErrorId::kNotEncrypted};
  return std::ranges::count(kIds, error.id()) > 0;
}

// The series' lease lets one pod at a time try, and its line of descent refuses all after the
// first.
void save_once_ready(Pod& pod, ProcessId first, const std::string& series) {
  for (const Clock::time_point start = Clock::now(); !pod.is_ready(); pod.look_up()) {
    // The longer a pod takes, the less often the API server is asked.
    std::this_thread::sleep_for(kReadinessInterval + (Clock::now() - start) / 50);
    if (!is_viable(first)) return;
  }
  service::Children children;
  service::SignalBell bell(children, 0, nullptr);
  int tries = 0;
  service::HostCrew crew = crew_of_pod(
      children, series, false, [&](const service::Verb& verb, const service::Result& result) {
        const bool is_anothers = result.error && (result.error->id() == ErrorId::kWrongJob ||
                                                  result.error->id() == ErrorId::kInUse);
        if (!is_anothers) pod.report(verb, result);
        if (!result.error || ++tries == kWarmTriesMax) static_cast<void>(::raise(SIGINT));
      });
  supervisor::attend({.every = kRetryInterval, .keep = 1, .expects_notice = false}, crew, bell,
                     first);
}

}  // namespace

void start_warm(const PodLaunch& launch) {
  if (launch.pod.role_of(launch.pod.container_name()) == Pod::Role::kInit)
    return launch.call.create(launch.streams);
  // Without its revision, a pod could take the snapshot of one from before a rollout.
  if (cluster_api::is_set_up() && !launch.pod.is_known())
    return launch.start_cold("the API server has not said which pod this is.");
  const std::string name = launch.series_named("warm", likeness_of(launch.pod));
  const std::string series = launch.admit(name);
  note_use(launch.pod, name, "");
  const std::optional<Error> error = launch.restore(series);
  if (!error) return;
  if (is_unfit(*error)) log::if_fails(log::note, [&] { remove_series(series); });
  launch.start_cold(error->id() == ErrorId::kNoSnapshot
                        ? "no pod like this one has been saved to " + series + " yet."
                        : in_one_line(*error));
  if (!cluster_api::is_set_up()) return;
  const ProcessId first = launch.call.state().process;
  fork_minder([&] {
    launch.streams.give_up();
    save_once_ready(launch.pod, first, series);
  });
}

}  // namespace ckpt
