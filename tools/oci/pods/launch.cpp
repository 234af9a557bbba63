#include "tools/oci/pods/launch.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/base/log.h"
#include "tools/oci/pods/minder.h"
#include "tools/oci/pods/warm.h"
#include "tools/oci/tracking.h"

namespace ckpt {
namespace {

constexpr std::array kWaysToStart = {"restore-from", "warm", "continue"};
constexpr std::array kOtherWishes = {"every",  "on-failure", "track",     "allow",
                                     "signal", "values",     "container", "group"};
constexpr std::size_t kSeriesNameBytesMax = 63;

auto count_ways(const Pod& pod) {
  return std::ranges::count_if(kWaysToStart,
                               [&](const char* way) { return !pod.wish(way).empty(); });
}

void check_wishes(const Pod& pod) {
  for (const auto& [key, value] : pod.spec().annotations) {
    if (!key.starts_with("ckpt/")) continue;
    const std::string name = key.substr(key.find('/') + 1);
    if (std::ranges::count(kWaysToStart, name) + std::ranges::count(kOtherWishes, name) > 0)
      continue;
    pod.warn("UnknownAnnotation",
             fmt::format("{} has no effect. After ckpt/ may come: {}, {}.", key,
                         fmt::join(kWaysToStart, ", "), fmt::join(kOtherWishes, ", ")));
  }
  if (count_ways(pod) > 1) {
    throw Error(Outcome::kUsage,
                "ckpt/restore-from, ckpt/warm and ckpt/continue exclude each other",
                "Keep one of them.");
  }
  for (const auto& [name, way] :
       {std::pair("every", "continue"), {"group", "continue"}, {"on-failure", "restore-from"}}) {
    if (pod.wish(name).empty() || !pod.wish(way).empty()) continue;
    throw Error(Outcome::kUsage, fmt::format("ckpt/{} goes only with ckpt/{}", name, way),
                "Leave it out, or add the other.");
  }
}

void start_from_named(const PodLaunch& launch) {
  const bool may_start_cold = launch.pod.choice("on-failure", {"fail", "cold-start"}) != "fail";
  try {
    if (const auto error = launch.restore(launch.admit(launch.pod.wish("restore-from"))))
      throw Error(*error);
  } catch (const Error& error) {
    if (!may_start_cold) throw;
    launch.start_cold(in_one_line(error));
  }
}

void complete_spec(RuncCall& call, Pod& pod, bool is_part_of_group) {
  const std::string obstacle = pod.choice("track", {"false", "true"}) == "true"
                                   ? add_tracker(pod.bundle(), pod.spec(), is_part_of_group)
                                   : "";
  if (!obstacle.empty()) {
    pod.warn("Untracked",
             fmt::format("Starting without the tracker, since the image {}. Use an image with "
                         "glibc 2.34 or newer and no other C library, or leave ckpt/track out.",
                         obstacle));
  }
  if (uses_snapshots(pod)) call.amend_spec();
  pod.mark_own_variables();
}

void prepare_and_start(RuncCall& call, Pod& pod, ContainerStreams& streams) {
  pod.look_up(uses_snapshots(pod) ? cluster_api::kPatience : Duration(0));
  if (pod.role_of(pod.container_name()) == Pod::Role::kDebug) return call.create(streams);
  check_wishes(pod);
  if (!uses_snapshots(pod)) {
    complete_spec(call, pod, false);
    return call.create(streams);
  }
  const PodLaunch launch{call, pod, streams, Tenant::of(pod.space())};
  if (!pod.wish("continue").empty()) {
    const Keeping keeping = keeping_of(launch);
    complete_spec(call, pod, keeping.group.has_value());
    return start_kept(launch, keeping);
  }
  complete_spec(call, pod, false);
  if (!pod.wish("warm").empty()) return start_warm(launch);
  start_from_named(launch);
}

}  // namespace

std::string PodLaunch::admit(const std::string& location) const {
  std::string address = tenant.confine(location);
  for (const Path& source : pod.spec().writable_sources) {
    if (!tenant.is_exposed_by(source)) continue;
    throw Error(Outcome::kRefused,
                fmt::format("the pod could write to its snapshots through {}", source.string()),
                "Mount that read-only, or not at all.", ErrorId::kNotPermitted);
  }
  return address;
}

std::string PodLaunch::series_named(const std::string& wish, const std::string& suffix) const {
  const std::string name = pod.wish(wish);
  if (!is_made_of(name, "-_") || name.size() > kSeriesNameBytesMax) {
    throw Error(
        Outcome::kUsage, fmt::format("ckpt/{} is \"{:.100}\"", wish, name),
        fmt::format("Give a name of up to {} letters, digits, - and _.", kSeriesNameBytesMax));
  }
  return fmt::format("{}.{}{}{}", name, pod.container_name(), suffix.empty() ? "" : ".", suffix);
}

std::optional<Error> PodLaunch::restore(const std::string& location) const {
  const service::Result result = call.restore(streams, location);
  if (result.error) return cannot_start_from(location, *result.error);
  pod.report(service::RestoreJob(), result);
  return std::nullopt;
}

void PodLaunch::start_cold(const std::string& reason) const {
  pod.inform("ColdStart", "Starting cold: " + reason);
  call.create(streams);
}

bool uses_snapshots(const Pod& pod) { return count_ways(pod) > 0; }

void launch_pod(RuncCall call, Pod& pod) {
  ContainerStreams streams(pod.bundle() / "ckpt.log");
  log::show_times();
  try {
    prepare_and_start(call, pod, streams);
  } catch (...) {
    pod.warn("Refused", in_one_line(current_error()));
    throw;
  }
}

Error cannot_start_from(const std::string& location, const Error& error) {
  return {Outcome::kUndone, fmt::format("cannot start from {}: {}", location, in_one_line(error)),
          "", error.id()};
}

}  // namespace ckpt
