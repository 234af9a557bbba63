#include "tools/ckpt/output.h"

#include <cmath>
#include <csignal>
#include <cstdio>

#include "core/base/ranges.h"
#include "core/format/json_fields.h"
#include "tools/ckpt/text.h"
#include "tools/service/interrupts.h"

namespace ckpt {
namespace {

using service::Result;

double to_milliseconds(double seconds) { return std::round(seconds * 1000) / 1000; }

Json describe(const Blocker& blocker) {
  Json json = {{"message", printable(blocker.message)}, {"remedy", printable(blocker.remedy)}};
  if (blocker.pid != 0) json["pid"] = blocker.pid;
  json["id"] = to_string(blocker.id);
  return json;
}

Json describe(const std::vector<KeyValue>& labels) {
  Json json = Json::object();
  for (const KeyValue& label : labels) json[printable(label.key)] = printable(label.value);
  return json;
}

Json describe(const Listing& snapshot) {
  const Summary& summary = snapshot.summary;
  return {{"location", to_json_value(snapshot.name)}, {"id", printable(summary.id)},
          {"kind", to_string(summary.kind)},          {"created", printable(summary.created)},
          {"encrypted", !summary.sealed.empty()},     {"labels", describe(summary.labels)},
          {"raw_bytes", summary.raw_bytes},           {"stored_bytes", summary.stored_bytes}};
}

Json describe(const SeriesReport& series) {
  return {{"location", to_json_value(series.location)},
          {"state", series.state},
          {"pinned", to_json_value(series.pinned)}};
}

Json describe(const PassedOver& one) {
  Json json = describe(one.error.as_blocker());
  json["location"] = to_json_value(one.location);
  return json;
}

Json describe(const ProcessReport& process) {
  return {{"pid", process.pid},
          {"state", process.state},
          {"gpu_bytes", process.gpu_bytes},
          {"parked_bytes", process.parked_bytes},
          {"parked_ram_bytes", process.parked_ram_bytes},
          {"spilled_bytes", process.spilled_bytes},
          {"wakes", process.wakes},
          {"wake_seconds", to_milliseconds(process.wake_seconds)},
          {"command", to_json_value(process.command)}};
}

Json describe_each(const auto& list) {
  return transformed(list, [](const auto& one) { return describe(one); });
}

void add_files(Json& json, const FileChanges& files) {
  json["restored_files"] = to_json_value(files.restored);
  json["moved_aside"] = Json::array();
  for (const auto& [path, aside] : files.moved_aside)
    json["moved_aside"].push_back({{"path", to_json_value(path)}, {"to", to_json_value(aside)}});
}

void add_manifest(Json& json, const Manifest& manifest) {
  Json stored = Json::parse(serialize_manifest(manifest));
  for (const char* key : {"version", "id", "kind", "created", "writer", "hash", "host", "processes",
                          "attachments", "needed_files", "shared_files", "listeners", "streams",
                          "packs", "saved_paths", "saved_files", "container"}) {
    json[key] = std::move(stored[key]);
  }
  json["labels"] = describe(manifest.labels);
  json["encrypted"] = !manifest.sealed.empty();
}

void add_job(Json& json, const JobReport& job) {
  json["pid"] = job.processes.at(0).pid;
  if (!job.location.empty()) json["location"] = to_json_value(job.location);
  json["state"] = job.state;
  json["processes"] = describe_each(job.processes);
}

Json to_json(const Result& result) {
  Json json = {{"ok", !result.error}};
  if (result.error) json["error"] = describe(result.error->as_blocker());
  const auto add = [&](const char* key, const auto& value) {
    if (value) json[key] = *value;
  };
  const Report& report = result.report;
  add("pid", report.pid);
  add("engine", report.engine);
  add("id", report.snapshot_id);
  add("generation", report.generation);
  if (result.location) json["location"] = to_json_value(*result.location);
  json["seconds"] = to_milliseconds(result.seconds);
  if (report.paused_seconds) json["paused_seconds"] = to_milliseconds(*report.paused_seconds);
  for (const auto& [name, seconds] : result.phases) json["phases"][name] = to_milliseconds(seconds);
  if (!result.limited_by.empty()) json["limited_by"] = result.limited_by;
  add("raw_bytes", report.raw_bytes);
  add("stored_bytes", report.stored_bytes);
  if (report.stored_bytes && report.shared_bytes)
    json["own_bytes"] = *report.stored_bytes - *report.shared_bytes;
  add("shared_bytes", report.shared_bytes);
  add("reused_bytes", report.reused_bytes);
  add("sent_bytes", result.sent_bytes);
  add("peer", report.peer);
  if (report.precopy_paused_seconds)
    json["precopy_paused_seconds"] = to_milliseconds(*report.precopy_paused_seconds);
  add("after_status", result.after_status);
  json["blockers"] = result.error ? describe_each(result.error->blockers()) : Json::array();
  json["warnings"] = describe_each(report.warnings);
  if (result.manifest) add_manifest(json, *result.manifest);
  if (result.job) add_job(json, *result.job);
  if (result.jobs) {
    json["jobs"] = Json::array();
    for (const JobReport& job : *result.jobs) add_job(json["jobs"].emplace_back(), job);
  }
  if (report.files) add_files(json, *report.files);
  if (result.snapshots) json["snapshots"] = describe_each(*result.snapshots);
  if (result.series) json["series"] = describe_each(*result.series);
  if (result.removed) json["removed"] = describe_each(*result.removed);
  if (result.passed_over) json["passed_over"] = describe_each(*result.passed_over);
  return json;
}

}  // namespace

void print(const service::Verb& verb, const Result& result, const Output& output) {
  // The work is done whether or not anyone still reads this.
  ignore_signals({SIGPIPE, SIGTTOU, SIGXFSZ});
  const Text said = result.error ? Text() : text_for(verb, result);
  service::log_problems(result);
  const std::string text = output.json                       ? to_json(result).dump() + "\n"
                           : said.is_answer || !output.quiet ? said.lines
                                                             : "";
  std::FILE* stream = output.to_standard_error ? stderr : stdout;
  static_cast<void>(std::fputs(text.c_str(), stream));
  static_cast<void>(std::fflush(stream));
}

Result run_and_print(const service::Request& request, const Output& output,
                     service::WorkersExit exit) {
  const auto report = [&](const Result& result) { print(request.verb, result, output); };
  Result result = service::run(request, report, exit);
  report(result);
  return result;
}

}  // namespace ckpt
