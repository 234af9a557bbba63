#include "core/tracker/parking/settings.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <optional>

namespace ckpt::tracker {

extern "C" {
[[gnu::visibility("default")]] constinit parking::Home ckpt_tracker_home{};
}

namespace {

constinit std::optional<ShareSettings> settings;

std::uint64_t number_in(const char* name, std::uint64_t otherwise = 0) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::strtoull(text, nullptr, 10) : otherwise;
}

[[gnu::constructor]] void read_settings() { share_settings(); }

}  // namespace

parking::Terms ShareSettings::present_terms() const {
  struct stat space {};
  ::stat("/proc/self/ns/pid", &space);
  parking::Terms present = terms;
  present.pid_namespace = space.st_ino;
  return present;
}

// Another library's constructor may call the driver before ours has run.
const ShareSettings& share_settings() {
  namespace variable = parking::variable;
  if (settings) return *settings;
  const parking::Terms terms{.job = number_in(variable::kJob),
                             .priority = static_cast<std::int64_t>(number_in(variable::kPriority)),
                             .idle_ms = number_in(variable::kIdleMs),
                             .host_bytes = number_in(variable::kHostBytes, UINT64_MAX)};
  settings.emplace(terms, parking::Meeting(::geteuid(), std::getenv));
  if (settings->shares()) ckpt_tracker_home = settings->meeting.directory;
  return *settings;
}

}  // namespace ckpt::tracker
