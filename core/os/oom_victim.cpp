#include "core/os/oom_victim.h"

#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <string_view>

#include "core/base/file.h"

namespace ckpt {
namespace {

constexpr const char* kScorePath = "/proc/self/oom_score_adj";
constexpr std::string_view kFirstChoice = "1000";

std::mutex score_mutex;
// Kept open, since a thread that has entered a container has no /proc/self.
UniqueFd score_file;
std::string former_score;

void set_score(std::string_view score) {
  if (score_file) static_cast<void>(::write(score_file.get(), score.data(), score.size()) < 0);
}

}  // namespace

void volunteer_as_oom_victim() {
  const std::scoped_lock lock(score_mutex);
  const std::optional<std::string> score = read_text(kScorePath);
  if (score_file || !score) return;
  former_score = *score;
  score_file = try_open(kScorePath, O_WRONLY);
  set_score(kFirstChoice);
}

FormerOomScore::FormerOomScore() : lock_(score_mutex) { set_score(former_score); }

FormerOomScore::~FormerOomScore() { set_score(kFirstChoice); }

}  // namespace ckpt
