#include "core/engine/device/holder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>

#include <csignal>
#include <mutex>

#include "core/base/error.h"
#include "core/base/wait.h"
#include "core/os/shelter.h"
#include "core/os/unix_socket.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

constexpr const char* kJobVariable = "CKPT_HOLDER_OF";
// In the holder. Later releases look for it there.
constexpr int kQueue = 3;
constexpr int kQueueBytes = 64 << 20;

// The queues that this process has had and not emptied, by the PID of their holder. A rollback gets
// a new engine, and the holder may have died by then.
std::mutex left_mutex;
std::map<pid_t, UniqueFd> left_queues;

bool has_nothing(int queue) {
  int bytes = 0;
  return ::ioctl(queue, FIONREAD, &bytes) == 0 && bytes == 0;
}

}  // namespace

Holder::Holder(ProcessId job) {
  std::tie(queue_, inlet_) = make_socket_pair(SOCK_SEQPACKET);
  // Without the right to do so, there is still room for some hundred batches.
  ::setsockopt(inlet_.get(), SOL_SOCKET, SO_SNDBUFFORCE, &kQueueBytes, sizeof kQueueBytes);
  process_.emplace(Subprocess::Options{
      .command = {own_program()},
      .environment = {fmt::format("{}={} {}", kJobVariable, job.pid, job.start_time)},
      .descriptors = {{kQueue, queue_.get()}},
      .directory = "/",
      .own_session = true});
  id_ = process_status(process_->pid()).value_or(ProcessStatus()).id;
  Shelter(job.pid).take_in(id_.pid);
}

std::unique_ptr<Holder> Holder::find(ProcessId holder) {
  {
    const std::lock_guard lock(left_mutex);
    if (auto left = left_queues.extract(holder.pid))
      return std::unique_ptr<Holder>(new Holder(holder, std::move(left.mapped())));
  }
  if (!is_alive(holder)) return nullptr;
  UniqueFd queue = copy_descriptor(holder.pid, kQueue);
  const int error_number = errno;
  if (!is_viable(holder)) return nullptr;
  if (!queue) throw os_error(fmt::format("reach into process {}", holder.pid), error_number);
  return std::unique_ptr<Holder>(new Holder(holder, std::move(queue)));
}

Holder::~Holder() {
  if (is_empty()) return;
  if (process_) process_->disown();
  const std::lock_guard lock(left_mutex);
  left_queues[id_.pid] = std::move(queue_);
}

bool Holder::is_empty() const { return has_nothing(queue_.get()); }

void Holder::push(const Batch& batch) {
  const std::vector<int> numbers = tracker::numbers_of(batch.descriptors);
  if (!tracker::send_message(inlet_.get(), std::array{batch.first, batch.count}, numbers))
    throw os_error("keep hold of the job's GPU memory", errno);
}

std::optional<Holder::Batch> Holder::front() const {
  if (is_empty()) return std::nullopt;
  std::array<std::uint32_t, 2> range{};
  std::vector<UniqueFd> descriptors;
  const bool has_read = tracker::receive_message(queue_.get(), range, descriptors, MSG_PEEK);
  if (!has_read || descriptors.size() != range[1])
    throw os_error("take back the job's GPU memory", has_read ? EMFILE : errno);
  return Batch{range[0], range[1], std::move(descriptors)};
}

void Holder::pop() {
  std::uint32_t first = 0;
  if (::recv(queue_.get(), &first, sizeof first, MSG_DONTWAIT) < 0)
    throw os_error("let go of the job's old GPU memory", errno);
}

std::optional<int> run_as_holder() {
  const char* variable = std::getenv(kJobVariable);
  if (variable == nullptr) return std::nullopt;
  const std::vector<std::string_view> numbers = split(variable, " ");
  const ProcessId job{static_cast<pid_t>(leading_number(numbers.at(0)).value_or(0)),
                      leading_number(numbers.at(1)).value_or(0)};
  // Not a name that `pkill ckpt` matches, and not the out-of-memory killer's choice.
  ::prctl(PR_SET_NAME, "gpu-mem-holder");
  if (const UniqueFd score = try_open("/proc/self/oom_score_adj", O_WRONLY))
    static_cast<void>(::write(score.get(), "-1000", 5) < 0);
  sigset_t signals;
  sigfillset(&signals);
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  for (pollfd inlet{kQueue, 0, 0}; is_alive(job); std::this_thread::sleep_for(5 * kPollInterval)) {
    const bool is_let_go = ::poll(&inlet, 1, 0) > 0;
    if (is_let_go && has_nothing(kQueue)) break;
  }
  return 0;
}

}  // namespace ckpt
