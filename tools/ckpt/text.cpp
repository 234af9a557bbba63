#include "tools/ckpt/text.h"

#include <fmt/core.h>

#include "core/base/log.h"
#include "core/base/ranges.h"

namespace ckpt {
namespace {

using service::Result;

std::string join_words(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + printable(word);
  return line;
}

// Such as "9.70 GiB (5.60 GiB stored) in 4.1 s, limited by storage".
std::string summarize(const Result& result) {
  const Report& report = result.report;
  double seconds = 0;
  for (const auto& phase : result.phases) seconds += phase.second;
  std::string text = report.raw_bytes ? format_size(*report.raw_bytes) + " " : "";
  if (report.stored_bytes) {
    const std::uint64_t shared = report.shared_bytes.value_or(0);
    text += fmt::format("({} stored{}) ", format_size(*report.stored_bytes),
                        shared > 0 ? fmt::format(", {} of it shared", format_size(shared)) : "");
  }
  text += fmt::format("in {:.2f} s", seconds);
  if (report.paused_seconds) text += fmt::format(", paused for {:.2f} s", *report.paused_seconds);
  if (report.engine && report.engine != "none") text += fmt::format(", {} engine", *report.engine);
  return result.limited_by.empty() ? text
                                   : fmt::format("{}, limited by {}", text, result.limited_by);
}

std::string table_of(const Manifest& manifest) {
  std::string text;
  const auto row = [&](const char* label, const std::string& value) {
    text += fmt::format("{:<10}{}\n", label, printable(value));
  };
  const HostInfo& host = manifest.host;
  row("Snapshot", fmt::format("{} ({}, format {}{})", manifest.id, to_string(manifest.kind),
                              manifest.format, manifest.sealed.empty() ? "" : ", encrypted"));
  row("Created", fmt::format("{} on {} by {}", manifest.created, host.name, manifest.writer));
  row("Host", fmt::format("{}, Linux {}{}", host.cpu, host.kernel,
                          host.criu.empty() ? "" : ", CRIU " + host.criu));
  if (!host.driver.empty())
    row("Driver", fmt::format("{}, {} engine", host.driver, manifest.engine));
  for (const GpuInfo& gpu : host.gpus) row("GPU", fmt::format("{} ({})", gpu.name, gpu.uuid));

  std::uint64_t gpu_bytes = 0;
  for (const StreamInfo& stream : manifest.streams) {
    if (stream.kind == StreamKind::kGpuImage || stream.kind == StreamKind::kDeviceMemory)
      gpu_bytes += stream.bytes;
  }
  row("Holds", fmt::format("{} of GPU images, {} of host state and files", format_size(gpu_bytes),
                           format_size(manifest.raw_bytes() - gpu_bytes)));
  row("Stored", fmt::format("{} in {} pack{}: {} its own, {} shared with a parent",
                            format_size(manifest.stored_bytes()), manifest.packs.size(),
                            manifest.packs.size() == 1 ? "" : "s",
                            format_size(manifest.stored_bytes() - manifest.shared_bytes()),
                            format_size(manifest.shared_bytes())));
  for (const KeyValue& label : manifest.labels) row("Label", label.key + "=" + label.value);
  if (manifest.is_container()) row("Container", manifest.container.root);
  for (const std::string& path : manifest.saved_paths) row("Files", path);
  for (const ProcessInfo& process : manifest.processes) {
    row("Process",
        fmt::format("{} (user {}{}): {}", process.pid, process.uid,
                    process.driver_thread != 0 ? ", CUDA" : "", join_words(process.command)));
  }
  return text;
}

std::string table_of(const JobReport& job) {
  const pid_t pid = job.processes.at(0).pid;
  std::string text = fmt::format("Job {} is {}", pid, job.state);
  if (!job.location.empty()) text += " to " + printable(job.location.string());
  if (job.state == "interrupted") text += fmt::format(": run `ckpt recover --pid {}`", pid);
  const auto size_of = [](std::uint64_t bytes) { return bytes > 0 ? format_size(bytes) : "-"; };
  if (sum_of(job.processes, &ProcessReport::parked_bytes) > 0) {
    text += fmt::format(", with {} in RAM and {} on disk",
                        format_size(sum_of(job.processes, &ProcessReport::parked_ram_bytes)),
                        format_size(sum_of(job.processes, &ProcessReport::spilled_bytes)));
  }
  constexpr const char* kRow = "\n{:>8}  {:<12}  {:>10}  {:>10}  {}";
  text += fmt::format(kRow, "PID", "STATE", "GPU MEMORY", "PARKED", "COMMAND");
  for (const ProcessReport& process : job.processes) {
    text += fmt::format(kRow, process.pid, process.state, size_of(process.gpu_bytes),
                        size_of(process.parked_bytes), join_words(process.command));
  }
  return text + "\n";
}

Text say(const service::SaveJob& verb, const Result& result) {
  return {fmt::format("Saved {}process {} to {}: {}\n", verb.stop ? "and stopped " : "", verb.pid,
                      printable(*result.location), summarize(result))};
}

Text say(const service::RestoreJob& verb, const Result& result) {
  if (const std::optional<FileChanges>& files = result.report.files) {
    for (const auto& [path, aside] : files->moved_aside)
      log::event(fmt::format("moved {} to {}", path, aside));
    if (!files->restored.empty())
      log::note(fmt::format("put back {} of the job's files", files->restored.size()));
    log::note("restored " + summarize(result));
  }
  if (verb.members.empty()) return {fmt::format("{}\n", *result.report.pid), true};
  return {fmt::format("Continued the job from {} as process {}\n", printable(*result.location),
                      *result.report.pid)};
}

Text say(const service::SuspendJob& verb, const Result& result) {
  return {fmt::format("Suspended process {} to {}: {}\n", verb.pid,
                      printable(result.location.value_or("RAM")), summarize(result))};
}

Text say(const service::ParkJob& verb, const Result& result) {
  return {fmt::format("Parked process {}: {}\n", verb.pid, summarize(result))};
}

Text say(const service::ResumeJob& verb, const Result& result) {
  return {fmt::format("Resumed process {} {}\n", verb.pid, summarize(result))};
}

Text say(const service::RecoverJob& verb, const Result& result) {
  const Report& report = result.report;
  return {report.peer ? fmt::format("The job runs at {} as process {}\n", *report.peer, *report.pid)
                      : fmt::format("Process {} is running\n", verb.pid)};
}

Text say(const service::MigrateJob& verb, const Result& result) {
  return {fmt::format("Moved process {} to {}, where it is process {}: {}\n", verb.pid,
                      *result.report.peer, *result.report.pid, summarize(result))};
}

Text say(const service::Check& /*verb*/, const Result& /*result*/) { return {"No blockers\n"}; }

Text say(const service::Status& /*verb*/, const Result& result) {
  if (result.job) return {table_of(*result.job), true};
  std::string text;
  for (const JobReport& job : *result.jobs) text += (text.empty() ? "" : "\n") + table_of(job);
  return {text.empty() ? "No job uses a GPU, and ckpt has paused none\n" : text, true};
}

Text say(const service::DriverCall& /*verb*/, const Result& result) {
  if (result.driver_state) return {fmt::format("{}\n", to_string(*result.driver_state)), true};
  return {result.driver_thread ? fmt::format("{}\n", *result.driver_thread) : "", true};
}

Text say(const service::Inspect& /*verb*/, const Result& result) {
  return {table_of(*result.manifest), true};
}

Text say(const service::Verify& /*verb*/, const Result& result) {
  return {fmt::format("{} is intact: {}\n", printable(*result.location), summarize(result))};
}

Text say(const service::Copy& /*verb*/, const Result& result) {
  return {fmt::format("Copied {} to {}: {}\n", printable(*result.source),
                      printable(*result.location), summarize(result))};
}

Text say(const service::List& /*verb*/, const Result& result) {
  constexpr const char* kRow = "{:<20}  {:>10}  {:>10}  {}\n";
  std::string text = fmt::format(kRow, "CREATED", "SIZE", "STORED", "LOCATION AND LABELS");
  for (const Listing& snapshot : *result.snapshots) {
    const Summary& summary = snapshot.summary;
    std::vector<std::string> words = {snapshot.name};
    for (const KeyValue& label : summary.labels) words.push_back(label.key + "=" + label.value);
    text += fmt::format(kRow, printable(summary.created), format_size(summary.raw_bytes),
                        format_size(summary.stored_bytes), join_words(words));
  }
  for (const SeriesReport& series : *result.series) {
    text += fmt::format("The series {} is {}\n", printable(series.location), series.state);
    for (const std::string& snapshot : series.pinned)
      text += fmt::format("  {} is pinned: a process died after it\n", printable(snapshot));
  }
  return {text, true};
}

Text say(const service::Delete& /*verb*/, const Result& result) {
  std::string text;
  for (const Listing& snapshot : *result.removed)
    text += fmt::format("Deleted {}\n", printable(snapshot.name));
  return {text};
}

Text say(const service::Prune& verb, const Result& result) {
  const bool is_dry_run = verb.retention.is_dry_run;
  std::string text;
  for (const Listing& snapshot : *result.removed)
    text +=
        fmt::format("{} {}\n", is_dry_run ? "Would remove" : "Removed", printable(snapshot.name));
  return {text + fmt::format("Kept {}\n", result.snapshots->size()), is_dry_run};
}

Text say(const service::Keygen& verb, const Result& /*result*/) {
  return {fmt::format("Wrote a key to {}; copy it to the other nodes\n",
                      printable(verb.file.string()))};
}

Text say(const service::CheckParent& /*verb*/, const Result& /*result*/) { return {}; }

Text say(const service::TendSeries& /*verb*/, const Result& /*result*/) { return {}; }

Text say(const service::Serve& /*verb*/, const Result& /*result*/) { return {"Stopped serving\n"}; }

Text say(const service::Arbitrate& /*verb*/, const Result& /*result*/) {
  return {"Stopped the arbiter\n"};
}

}  // namespace

Text text_for(const service::Verb& verb, const Result& result) {
  return std::visit([&](const auto& one) { return say(one, result); }, verb);
}

}  // namespace ckpt
