#include "tools/oci/tracking.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/stat.h>

#include <nlohmann/json.hpp>
#include <set>

#include "core/container/mounts.h"
#include "tools/ckpt/job_environment.h"

namespace ckpt {
namespace {

using Variables = std::map<std::string, std::string>;

constexpr const char* kTrackerInside = "/.ckpt/libckpt_tracker.so";
constexpr const char* kLibraryPath =
    "/lib/x86_64-linux-gnu:/usr/lib/x86_64-linux-gnu:/lib64:/usr/lib64:";

// The versions of glibc's symbols that a library defines or needs. Their names are among its first
// bytes, each between two zeros.
std::set<std::string> glibc_versions_in(const Path& library) {
  const std::string start = read_up_to(open_file(library, O_RDONLY).get(), kMiB, library);
  std::set<std::string> versions;
  for (const std::string_view word : split(start, std::string_view("\0", 1))) {
    if (word.starts_with("GLIBC_")) versions.emplace(word);
  }
  return versions;
}

// Empty if every C library in the image can load the tracker.
std::string obstacle_in(const Path& root_path, const std::string& library_path) {
  const UniqueFd root = open_file(root_path, O_PATH | O_DIRECTORY);
  if (open_within(root, "/lib/ld-musl-x86_64.so.1", O_PATH)) return "has musl";
  const std::set<std::string> needed = glibc_versions_in(tracker_library());
  const std::string directories = kLibraryPath + library_path;
  bool has_glibc = false;
  for (const std::string_view directory : split(directories, ":")) {
    // The image may have a device or a FIFO there, which must not be opened.
    const UniqueFd libc = open_within(root, Path(directory) / "libc.so.6", O_PATH);
    if (!S_ISREG(stat_of(libc.get()).st_mode)) continue;
    has_glibc = true;
    const std::set<std::string> defined = glibc_versions_in(path_through(libc.get()));
    for (const std::string& version : needed) {
      if (!defined.contains(version)) return "has a C library without " + version;
    }
  }
  return has_glibc ? "" : "has no glibc";
}

}  // namespace

nlohmann::json read_only_bind(const Path& source, const Path& destination) {
  return {{"destination", destination.string()},
          {"type", "bind"},
          {"source", source.string()},
          {"options", {"bind", "ro", "nosuid", "nodev"}}};
}

std::string add_tracker(const Path& bundle, const ContainerSpec& spec, bool is_part_of_group) {
  const Path file = bundle / ContainerSpec::kFileName;
  nlohmann::json json = nlohmann::json::parse(read_text(file).value_or(""));
  Variables variables;
  for (const KeyValue& variable : spec.environment) variables[variable.key] = variable.value;
  std::string obstacle =
      obstacle_in(bundle / spec.root,
                  variables.contains("LD_LIBRARY_PATH") ? variables["LD_LIBRARY_PATH"] : "");
  if (obstacle.empty()) {
    const Launch launch{json["process"].value("args", std::vector<std::string>()), variables,
                        is_part_of_group};
    variables.merge(job_defaults(launch, true));
    variables["LD_PRELOAD"] = preloads_with(variables["LD_PRELOAD"], kTrackerInside);
    nlohmann::json& environment = json["process"]["env"] = nlohmann::json::array();
    for (const auto& [name, value] : variables)
      environment.push_back(fmt::format("{}={}", name, value));
  }
  // In either case, since a copy must have the mounts of its original.
  json["mounts"].push_back(read_only_bind(tracker_library(), kTrackerInside));
  replace_text(file, json.dump());
  return obstacle;
}

}  // namespace ckpt
