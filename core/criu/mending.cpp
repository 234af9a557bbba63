#include "core/criu/mending.h"

#include <fmt/core.h>
#include <netinet/tcp.h>
#include <sys/mman.h>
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

// CRIU binds each socket to the name that it once had, and first removes whatever is there. It
// removes that of an accepted connection too, though its listener may be another program's now.
void mend_socket_files(CriuFiles& files, const std::vector<SocketNames>& moved) {
  std::map<std::uint64_t, std::string> paths;
  for (const auto& [pid, fd, names] : moved) paths[file_ids_of(files, pid)[fd]] = names.at(0);
  change_files(files, FileEntry::kUsk, [&](Message socket) -> Replacement {
    using enum UnixSkEntry;
    const Message name = child(socket, kName);
    if (name.empty() || name.data()[0] == '\0') return std::nullopt;
    const Numbers<UnixSkEntry> field(socket);
    Edit<UnixSkEntry> edit(socket);
    edit.erase(kNameDir).erase(kDeleted);
    if (paths.contains(field[kId])) return edit.set(kName, paths[field[kId]] + '\0').text();
    if (field[kType] == SOCK_DGRAM || field[kState] != TCP_ESTABLISHED) return std::nullopt;
    return edit.set(kName, "").erase(kFilePerms).text();
  });
}

// CRIU would lock them outright, which fills them.
void unlock_lazily_locked_areas(CriuFiles& files, const ThreadState& state) {
  const std::vector<AddressRange>& ranges = state.lazily_locked_ranges;
  if (ranges.empty()) return;
  change_area_flags(files, state.thread, [&](const Numbers<VmaEntry>& area) {
    const bool is_lazy =
        std::ranges::binary_search(ranges, area[VmaEntry::kStart], {}, &AddressRange::begin);
    return area[VmaEntry::kFlags] & ~std::uint64_t{is_lazy ? MAP_LOCKED : 0U};
  });
}

}  // namespace

bool is_mended(const std::string& name) {
  return describes_passed_descriptors(name) || is_tcp_stream_file(name) ||
         name.starts_with("ids-") || name == "pstree.img" || name == "remap-fpath.img" ||
         name == "tty-info.img";
}

void mend_files(CriuFiles& files, const Manifest& manifest, const StandIns& stand_ins) {
  detach_session(files);
  put_in_stand_ins(files, stand_ins);
  put_senders_last(files);
  mend_timers(files, manifest.frozen);
  mend_socket_files(files, manifest.socket_files);
  for (const ThreadState& state : manifest.thread_states) unlock_lazily_locked_areas(files, state);
  if (has_connections(manifest)) mend_connections(files, manifest.group.links);
}

void forget_modes(CriuFiles& files, const Manifest& manifest) {
  std::set<std::string_view> needed;
  for (const NeededFile& file : manifest.needed_files) needed.insert(file.path);
  change_files(files, FileEntry::kReg, [&](Message file) -> Replacement {
    if (!needed.contains(child(file, RegFileEntry::kName).to_string())) return std::nullopt;
    return Edit<RegFileEntry>(file).erase(RegFileEntry::kMode).text();
  });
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
