#include "tools/ckpt/result.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>

#include "core/format/json_fields.h"

namespace ckpt {
namespace {

double to_milliseconds(double seconds) { return std::round(seconds * 1000) / 1000; }

Json describe(const Blocker& blocker) {
  Json json = {{"message", printable(blocker.message)}, {"remedy", printable(blocker.remedy)}};
  if (blocker.pid != 0) json["pid"] = blocker.pid;
  if (!blocker.id.empty()) json["id"] = printable(blocker.id);
  return json;
}

void add_manifest(Json& json, const Manifest& manifest) {
  Json stored = Json::parse(serialize_manifest(manifest));
  for (const char* key :
       {"version", "id", "kind", "created", "writer", "hash", "host", "processes", "attachments",
        "needed_files", "shared_files", "listeners", "streams", "packs"}) {
    json[key] = std::move(stored[key]);
  }
}

void add_job(Json& json, const JobReport& job) {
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
  if (result.error) json["error"] = describe({0, result.error->what(), result.error->remedy()});
  const auto add = [&](const char* key, const auto& value) {
    if (value) json[key] = *value;
  };
  const Report& report = result.report;
  add("pid", report.pid);
  add("engine", report.engine);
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
  return json;
}

void print_error(const Error& error) {
  std::vector<Blocker> causes = error.blockers();
  if (causes.empty()) causes.push_back({0, error.what(), error.remedy()});
  for (const Blocker& cause : causes) log::error(cause.message, cause.remedy);
}

}  // namespace

void print(const Result& result, const Output& output) {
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
