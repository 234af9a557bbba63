#include "tools/ckpt/interrupts.h"

#include <csignal>

namespace ckpt {
namespace {

constinit Cancellation::Source source;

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

void ignore_signals(std::initializer_list<int> signals) { handle(signals, SIG_IGN); }

}  // namespace ckpt
