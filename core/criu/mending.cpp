#include "core/criu/mending.h"

#include <fmt/core.h>
#include <sys/timerfd.h>

#include "core/criu/image_edit.h"
#include "core/criu/passed_descriptors.h"
#include "core/criu/session.h"
#include "core/criu/tcp.h"

namespace ckpt {
namespace {

using namespace criu_image;

bool has_connections(const Manifest& manifest) {
  return std::ranges::any_of(manifest.streams, is_tcp_stream_file, &StreamInfo::name);
}

// CRIU sets each timerfd to the time that it had left.
void mend_timers(CriuFiles& files, std::uint64_t frozen) {
  constexpr std::uint64_t kSecond = 1'000'000'000;
  change_files(files, FileEntry::kTfd, [&](Message message) -> Replacement {
    using enum TimerfdEntry;
    const Numbers<TimerfdEntry> timer(message);
    std::uint64_t left = timer[kVsec] * kSecond + timer[kVnsec];
    // The kernel starts a periodic timer again only when its tick is read.
    if (left == 0 && timer[kTicks] > 0) left = timer[kIsec] * kSecond + timer[kInsec];
    if (left == 0) return std::nullopt;
    // A time of day has come closer meanwhile.
    if (timer[kClockid] == CLOCK_REALTIME && (timer[kSettimeFlags] & TFD_TIMER_ABSTIME) != 0 &&
        frozen != 0) {
      left = std::max<std::uint64_t>(minus_or_zero(left, minus_or_zero(wall_time(), frozen)), 1);
    }
    return Edit<TimerfdEntry>(message)
        .set(kVsec, left / kSecond)
        .set(kVnsec, left % kSecond)
        .text();
  });
}

}  // namespace

bool is_mended(const std::string& name) {
  return describes_passed_descriptors(name) || is_tcp_stream_file(name) ||
         name.starts_with("ids-") || name == "pstree.img" || name == "tty-info.img";
}

void mend_files(CriuFiles& files, const Manifest& manifest, const StandIns& stand_ins) {
  detach_session(files);
  put_in_stand_ins(files, stand_ins);
  put_senders_last(files);
  mend_timers(files, manifest.frozen);
  if (has_connections(manifest)) mend_connections(files);
}

CriuRun::Options restore_options(const Path& directory, const Manifest& manifest,
                                 const StandIns& stand_ins,
                                 const std::vector<std::string>& container_options) {
  CriuRun::Options options{.direction = CriuRun::Direction::kRestore,
                           .directory = directory,
                           .arguments = {"--restore-detached", "--leave-stopped"},
                           .hooks = "post-restore",
                           .keeps_connections = has_connections(manifest)};
  options.arguments.insert(options.arguments.end(), container_options.begin(),
                           container_options.end());
  int number = 3;
  for (const auto& [name, fd] : stand_ins.inherited()) {
    options.arguments.insert(options.arguments.end(),
                             {"--inherit-fd", fmt::format("fd[{}]:{}", number, name)});
    options.descriptors[number++] = fd;
  }
  return options;
}

}  // namespace ckpt
