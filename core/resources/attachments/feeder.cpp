#include "core/resources/attachments/feeder.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/os/subprocess.h"

namespace ckpt {
namespace {

constexpr const char* kFeederVariable = "CKPT_FEEDER_SOURCES";
constexpr int kFirstSource = 3;

// False if nobody reads any more.
bool pass_on(int source) {
  for (std::vector<std::byte> buffer(64 * kKiB);;) {
    std::array<pollfd, 2> ends = {{{source, POLLIN, 0}, {STDOUT_FILENO, 0, 0}}};
    if (::poll(ends.data(), ends.size(), -1) < 0) continue;
    if (ends[1].revents != 0) return false;
    const ssize_t count = ::read(source, buffer.data(), buffer.size());
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return true;
    write_all(STDOUT_FILENO, Bytes(buffer).first(static_cast<std::size_t>(count)), "to the job");
  }
}

}  // namespace

UniqueFd start_feeder(const std::vector<int>& sources) {
  Pipe pipe = make_pipe();
  Subprocess::Options options{
      .command = {own_program()},
      .environment = {fmt::format("{}={}", kFeederVariable, sources.size())},
      .descriptors = {{STDOUT_FILENO, pipe.write_end.get()}},
      .directory = "/",
      .own_session = true};
  int number = kFirstSource;
  for (const int source : sources) options.descriptors[number++] = source;
  Subprocess(options).disown();
  return std::move(pipe.read_end);
}

std::optional<int> run_as_feeder() {
  const std::optional<std::uint64_t> count = leading_number(setting(kFeederVariable));
  if (!count) return std::nullopt;
  ::prctl(PR_SET_NAME, "ckpt-feeder");
  for (int source = 0; source < static_cast<int>(*count) && pass_on(kFirstSource + source);)
    ++source;
  return 0;
}

}  // namespace ckpt
