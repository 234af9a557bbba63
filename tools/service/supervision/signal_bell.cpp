#include "tools/service/supervision/signal_bell.h"

#include <poll.h>
#include <sys/signalfd.h>
#include <unistd.h>

namespace ckpt::service {

SignalBell::SignalBell(Children& children, int notice, ChildJob* job)
    : children_(children), notice_(notice), job_(job) {
  sigset_t signals;
  sigfillset(&signals);
  if (job == nullptr) sigdelset(&signals, SIGTSTP);
  struct sigaction hangup {};
  ::sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler == SIG_IGN && notice != SIGHUP) sigdelset(&signals, SIGHUP);  // nohup
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  // These come of our own reads and writes.
  for (const int signal : {SIGPIPE, SIGXFSZ, SIGTTIN, SIGTTOU}) sigdelset(&signals, signal);
  signals_ = UniqueFd(::signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
  if (!signals_) throw os_error("take signals", errno);
}

std::optional<supervisor::Call> SignalBell::wait(Duration patience,
                                                 const std::vector<int>& descriptors) {
  std::vector<pollfd> watched = {{signals_.get(), POLLIN, 0}};
  for (const int fd : descriptors) watched.push_back({fd, POLLIN, 0});
  ::poll(watched.data(), watched.size(), static_cast<int>(patience.count()));
  children_.reap();
  if (job_ != nullptr) job_->look_around();
  for (signalfd_siginfo info{}; ::read(signals_.get(), &info, sizeof info) == sizeof info;) {
    if (auto call = answer(static_cast<int>(info.ssi_signo), info.ssi_code == SI_KERNEL))
      return call;
  }
  return std::nullopt;
}

std::optional<supervisor::Call> SignalBell::answer(int signal, bool is_from_terminal) {
  using enum supervisor::Call::Kind;
  if (signal == notice_) return {{kNotice, signal}};
  if (signal == SIGCHLD || signal == SIGCONT) return std::nullopt;
  if (job_ == nullptr) {
    if (signal == SIGWINCH || signal == SIGURG) return std::nullopt;
    return {{kQuit, signal}};
  }
  if (!job_->exists() &&
      (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGQUIT))
    return {{kQuit, signal}};
  if (signal == SIGTSTP) {
    job_->stop_with_us();
  } else {
    job_->send(signal, is_from_terminal);
  }
  return std::nullopt;
}

}  // namespace ckpt::service
