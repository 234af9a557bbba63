#include "tools/ckpt/result.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>

#include "core/format/json_fields.h"

namespace ckpt {
namespace {

double to_milliseconds(double seconds) { return std::round(seconds * 1000) / 1000; }

Json describe(const Blocker& blocker) {
  Json json = {{"message", printable(blocker.message)}, {"remedy", printable(blocker.remedy)}};
  if (blocker.pid != 0) json["pid"] = blocker.pid;
  json["id"] = to_string(blocker.id);
  return json;
}

Json describe(const Error& error) {
  return describe({0, error.what(), error.remedy(), error.id()});
}

Json describe(const std::vector<KeyValue>& labels) {
  Json json = Json::object();
  for (const KeyValue& label : labels) json[printable(label.key)] = printable(label.value);
  return json;
}

Json describe(const std::vector<Listing>& snapshots) {
  Json json = Json::array();
  for (const Listing& snapshot : snapshots) {
    const Summary& summary = snapshot.summary;
    json.push_back({{"location", to_json_value(snapshot.name)},
                    {"id", printable(summary.id)},
                    {"kind", to_string(summary.kind)},
                    {"created", printable(summary.created)},
                    {"encrypted", !summary.sealed.empty()},
                    {"labels", describe(summary.labels)},
                    {"raw_bytes", summary.raw_bytes},
                    {"stored_bytes", summary.stored_bytes}});
  }
  return json;
}

void add_snapshots(Json& json, const Result& result) {
  if (result.snapshots) json["snapshots"] = describe(*result.snapshots);
  if (result.removed) json["removed"] = describe(*result.removed);
  if (!result.passed_over) return;
  json["passed_over"] = Json::array();
  for (const PassedOver& one : *result.passed_over) {
    json["passed_over"].emplace_back(describe(one.error))["location"] = to_json_value(one.location);
  }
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
  json["processes"] = Json::array();
  for (const ProcessReport& process : job.processes) {
    json["processes"].push_back({{"pid", process.pid},
                                 {"state", process.state},
                                 {"gpu_bytes", process.gpu_bytes},
                                 {"command", to_json_value(process.command)}});
  }
}

Json to_json(const Result& result) {
  Json json = {{"ok", !result.error}};
  if (result.error) json["error"] = describe(*result.error);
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
  json["blockers"] = Json::array();
  if (result.error) {
    for (const Blocker& blocker : result.error->blockers()) {
      json["blockers"].push_back(describe(blocker));
    }
  }
  json["warnings"] = Json::array();
  for (const Blocker& warning : report.warnings) json["warnings"].push_back(describe(warning));
  if (result.manifest) add_manifest(json, *result.manifest);
  if (result.job) add_job(json, *result.job);
  if (result.jobs) {
    json["jobs"] = Json::array();
    for (const JobReport& job : *result.jobs) add_job(json["jobs"].emplace_back(), job);
  }
  if (result.files) add_files(json, *result.files);
  add_snapshots(json, result);
  return json;
}

void print_error(const Error& error) {
  std::vector<Blocker> causes = error.blockers();
  if (causes.empty()) causes.push_back({0, error.what(), error.remedy(), error.id()});
  for (const Blocker& cause : causes) log::error(cause.message, cause.remedy);
}

}  // namespace

void print(const Result& result, const Output& output) {
  if (output.messages_fd) ::dup2(*output.messages_fd, STDERR_FILENO);
  for (const Blocker& warning : result.report.warnings)
    log::warning(warning.message, warning.remedy);
  if (result.error) print_error(*result.error);
  std::string text;
  if (output.json) {
    text = to_json(result).dump() + "\n";
  } else if (!result.error && !(output.quiet && result.text_is_commentary)) {
    text = result.text;
  }
  // The work is done whether or not anyone still reads this.
  std::FILE* stream = output.to_standard_error ? stderr : stdout;
  static_cast<void>(std::fputs(text.c_str(), stream));
  static_cast<void>(std::fflush(stream));
}

std::string summarize(const Context& context) {
  context.monitor().begin_phase("", "");
  const Report& report = context.report;
  double seconds = 0;
  for (const auto& phase : context.monitor().phases()) seconds += phase.second;
  std::string text = report.raw_bytes ? format_size(*report.raw_bytes) + " " : "";
  if (report.stored_bytes) {
    const std::uint64_t shared = report.shared_bytes.value_or(0);
    text += fmt::format("({} stored{}) ", format_size(*report.stored_bytes),
                        shared > 0 ? fmt::format(", {} of it shared", format_size(shared)) : "");
  }
  text += fmt::format("in {:.2f} s", seconds);
  if (report.paused_seconds) text += fmt::format(", paused for {:.2f} s", *report.paused_seconds);
  if (report.engine && report.engine != "none") text += fmt::format(", {} engine", *report.engine);
  const std::string stage = context.monitor().limiting_stage();
  return stage.empty() ? text : fmt::format("{}, limited by {}", text, stage);
}

std::string join_words(const std::vector<std::string>& words) {
  std::string line;
  for (const std::string& word : words) line += (line.empty() ? "" : " ") + printable(word);
  return line;
}

}  // namespace ckpt
