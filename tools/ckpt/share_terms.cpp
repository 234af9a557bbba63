#include "tools/ckpt/share_terms.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <random>

#include "core/base/wait.h"
#include "core/os/subprocess.h"
#include "core/tracker/message.h"
#include "core/tracker/parking/meeting.h"

namespace ckpt {
namespace {

constexpr std::chrono::seconds kArbiterPatience(10);

Error unusable_directory(const std::string& action, const char* remedy) {
  return {Outcome::kRefused, os_error(action, errno).what(), remedy, ErrorId::kBadPath};
}

void require_spill_directory(const Path& directory) {
  make_private_directory(directory);
  if (::access(directory.c_str(), W_OK | X_OK) != 0 || !S_ISDIR(stat_of(directory).st_mode)) {
    throw unusable_directory("keep parked state in " + directory.string(),
                             "Give --spill a directory that this user can write to.");
  }
}

parking::Meeting meeting_of(const std::map<std::string, std::string>& variables) {
  return {::geteuid(), [&](const char* name) { return variables.at(name).c_str(); }};
}

// The answer shows that the arbiter was not just then ending for lack of jobs.
bool is_expected(const parking::Meeting& meeting) {
  const UniqueFd arbiter(meeting.connect());
  parking::Order answer;
  std::vector<UniqueFd> unwanted;
  return arbiter &&
         tracker::send_message(arbiter.get(),
                               parking::Report{.kind = parking::Report::Kind::kExpect}) &&
         wait_readable(arbiter.get(), kArbiterPatience) &&
         tracker::receive_message(arbiter.get(), answer, unwanted);
}

void require_arbiter(const parking::Meeting& meeting) {
  const Clock::time_point deadline = Clock::now() + kArbiterPatience;
  for (unsigned tries = 0; !is_expected(meeting); ++tries) {
    if (Clock::now() > deadline) {
      throw Error(Outcome::kRefused,
                  fmt::format("no arbiter answers at {} or in {}", meeting.host_socket.data(),
                              meeting.directory.data()),
                  "End the arbiter if it is stopped or is of an earlier release, or set "
                  "CKPT_SHARE_DIR to a directory that can hold a socket.",
                  ErrorId::kPeerUnreachable);
    }
    if (tries % 100 == 0) meeting.start_arbiter();
    std::this_thread::sleep_for(kPollInterval);
  }
}

}  // namespace

std::map<std::string, std::string> prepare_to_share(const ShareTerms& terms) {
  namespace variable = parking::variable;
  std::random_device random;
  std::map<std::string, std::string> variables = {
      {variable::kJob,
       std::to_string(std::uniform_int_distribution<std::uint64_t>(1, UINT64_MAX)(random))},
      {variable::kPriority, std::to_string(terms.priority)},
      {variable::kIdleMs, std::to_string(terms.idle.value_or(Duration(0)).count())},
      {variable::kHostBytes, std::to_string(terms.host_memory.value_or(UINT64_MAX))},
      {variable::kSpill, terms.spill ? std::filesystem::absolute(*terms.spill).string() : ""},
      {variable::kProgram, own_program()}};
  // The job may change its working directory.
  for (const char* name : {variable::kHostSocket, variable::kDirectory}) {
    const std::string path = setting(name);
    variables[name] = path.empty() ? "" : std::filesystem::absolute(path).string();
  }
  const parking::Meeting meeting = meeting_of(variables);
  if (terms.spill) require_spill_directory(*terms.spill);
  const bool needs_directory = !terms.spill || !UniqueFd(meeting.connect_to_host());
  if (needs_directory && !parking::make_own_directory(meeting.directory.data())) {
    throw unusable_directory(fmt::format("have {} to this user alone", meeting.directory.data()),
                             "Set CKPT_SHARE_DIR to a directory on disk that only this user can "
                             "write to, and to the same one for each job.");
  }
  require_arbiter(meeting);
  return variables;
}

ArbiterKeeper::ArbiterKeeper(std::map<std::string, std::string>& variables)
    : meeting_(meeting_of(variables)), arbiter_(meeting_.connect()) {
  variables[parking::variable::kProgram] = "";
}

void ArbiterKeeper::look() {
  // An arbiter tells a silent client nothing but its own end.
  if (arbiter_ && !wait_readable(arbiter_.get(), Duration(0))) return;
  const Clock::time_point now = Clock::now();
  if (arbiter_ && ::access(meeting_.host_socket.data(), F_OK) == 0)
    next_start_ = now + parking::kHostArbiterPatience;
  arbiter_ = UniqueFd(meeting_.connect());
  if (arbiter_ || now < next_start_) return;
  next_start_ = now + parking::kArbiterStartInterval;
  meeting_.start_arbiter();
}

}  // namespace ckpt
