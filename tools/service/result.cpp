#include "tools/service/result.h"

#include "core/base/log.h"
#include "core/format/json_fields.h"

namespace ckpt {

template <typename Visit>
void fields(FileChanges& files, Visit visit) {
  visit("restored", files.restored);
  visit("moved_aside", files.moved_aside);
}

template <typename Visit>
void fields(Report& report, Visit visit) {
  visit("pid", report.pid);
  visit("engine", report.engine);
  visit("paused_seconds", report.paused_seconds);
  visit("precopy_paused_seconds", report.precopy_paused_seconds);
  visit("raw_bytes", report.raw_bytes);
  visit("stored_bytes", report.stored_bytes);
  visit("shared_bytes", report.shared_bytes);
  visit("reused_bytes", report.reused_bytes);
  visit("peer", report.peer);
  visit("warnings", report.warnings);
  visit("snapshot_id", report.snapshot_id);
  visit("generation", report.generation);
  visit("files", report.files);
}

}  // namespace ckpt

namespace ckpt::service {

// But for its errors, which cannot be made empty and filled in.
template <typename Visit>
void fields(Result& result, Visit visit) {
  visit("report", result.report);
  visit("seconds", result.seconds);
  visit("phases", result.phases);
  visit("limited_by", result.limited_by);
  visit("after_status", result.after_status);
  visit("sent_bytes", result.sent_bytes);
  visit("location", result.location);
  visit("source", result.source);
  visit("checked", result.checked);
  visit("prospects", result.prospects);
}

namespace {

Json pack_error(const Error& error) {
  return {{"outcome", static_cast<int>(error.outcome())},
          {"causes", to_json_value(error.causes())},
          {"are_blockers", !error.blockers().empty()}};
}

Error unpack_error(const Json& json) {
  const auto outcome = static_cast<Outcome>(json.at("outcome").get<int>());
  std::vector<Blocker> causes;
  from_json_value(json.at("causes"), causes);
  if (json.at("are_blockers").get<bool>()) return Error(causes).as(outcome);
  return {outcome, causes.at(0).message, causes.at(0).remedy, causes.at(0).id};
}

}  // namespace

void log_problems(const Result& result) {
  for (const Blocker& warning : result.report.warnings)
    log::warning(warning.message, warning.remedy);
  if (!result.error) return;
  for (const Blocker& cause : result.error->causes()) log::error(cause.message, cause.remedy);
}

std::string pack(const Result& result) {
  Json json = to_json_value(result);
  if (result.error) json["error"] = pack_error(*result.error);
  if (!result.passed_over) return json.dump();
  Json& list = json["passed_over"] = Json::array();
  for (const PassedOver& one : *result.passed_over)
    list.emplace_back(pack_error(one.error))["location"] = to_json_value(one.location);
  return json.dump();
}

std::optional<Result> unpack(std::string_view packed) {
  const Json json = Json::parse(packed, nullptr, false);
  if (!json.is_object()) return std::nullopt;
  Result result;
  from_json_value(json, result);
  if (json.contains("error")) result.error = unpack_error(json["error"]);
  if (!json.contains("passed_over")) return result;
  std::vector<PassedOver>& list = result.passed_over.emplace();
  for (const Json& one : json["passed_over"])
    list.push_back({unescape_bytes(one.at("location").get<std::string>()), unpack_error(one)});
  return result;
}

}  // namespace ckpt::service
