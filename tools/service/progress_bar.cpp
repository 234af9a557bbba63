#include "tools/service/progress_bar.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "core/base/log.h"
#include "core/base/wait.h"

namespace ckpt {
namespace {

constexpr Duration kRedrawInterval(100);
constexpr std::size_t kBarWidth = 16;

// A line that wraps cannot be drawn over.
std::size_t terminal_width() {
  winsize size{};
  return ::ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1 ? size.ws_col : 80;
}

}  // namespace

std::string progress_line(const Monitor::Progress& progress) {
  if (progress.expected_bytes == 0 || progress.done_bytes == 0) return progress.phase;
  const std::uint64_t total = std::max(progress.expected_bytes, progress.done_bytes);
  const double rate = static_cast<double>(progress.done_bytes) / std::max(progress.seconds, 1e-3);
  return fmt::format("{} [{:<{}}] {} of {}, {}/s, {:.0f} s left", progress.phase,
                     std::string(kBarWidth * progress.done_bytes / total, '='), kBarWidth,
                     format_size(progress.done_bytes), format_size(total),
                     format_size(static_cast<std::uint64_t>(rate)),
                     std::ceil(static_cast<double>(total - progress.done_bytes) / rate));
}

ProgressBar::ProgressBar(const Monitor& monitor)
    : thread_(std::async(std::launch::async, [&monitor, stop = stop_.get_future()] {
        while (!is_ready(stop, kRedrawInterval)) {
          log::progress(progress_line(monitor.progress()).substr(0, terminal_width() - 1));
        }
        log::progress("");
      })) {}

ProgressBar::~ProgressBar() { stop_.set_value(); }

}  // namespace ckpt
