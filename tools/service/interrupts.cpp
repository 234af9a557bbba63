#include "tools/service/interrupts.h"

#include <csignal>

namespace ckpt {
namespace {

constinit Cancellation::Source source;
constinit std::atomic<pid_t> workers_foreground = 0;
constinit std::atomic<bool> was_signalled = false;
constinit std::atomic<bool> was_told = false;

void interrupt_worker(int signal, siginfo_t* info, void* /*context*/) {
  const bool is_told_again = info->si_pid == workers_foreground && was_told.exchange(true);
  if (!was_signalled.exchange(true) || (is_told_again && signal == SIGINT)) source.request();
}

void handle(std::span<const int> signals, void (*handler)(int)) {
  struct sigaction action {};
  action.sa_flags = SA_RESTART;
  action.sa_handler = handler;
  for (const int signal : signals) ::sigaction(signal, &action, nullptr);
}

}  // namespace

Cancellation::Source& interrupts() { return source; }

void interrupt_on(std::span<const int> signals) {
  handle(signals, [](int /*signal*/) { source.request(); });
}

void interrupt_worker_on(std::span<const int> signals, pid_t foreground) {
  workers_foreground = foreground;
  struct sigaction action {};
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  action.sa_sigaction = interrupt_worker;
  for (const int signal : signals) ::sigaction(signal, &action, nullptr);
}

void ignore_signals(std::initializer_list<int> signals) { handle(signals, SIG_IGN); }

}  // namespace ckpt
