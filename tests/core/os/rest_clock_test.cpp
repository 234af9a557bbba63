#include "core/os/rest_clock.h"

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

#include "core/base/scope_exit.h"
#include "core/os/procfs.h"
#include "core/os/subprocess.h"

namespace ckpt {
namespace {

TEST(RestClock, RunsOnlyWhileAllOfTheTreeSleeps) {
  Subprocess shell({.command = {"/bin/sh", "-c", "while kill -0 $PPID; do :; done & wait"}});
  while (process_tree(shell.pid()).size() < 2) std::this_thread::sleep_for(Duration(1));
  const ProcessId spinner = status_or_blank(process_tree(shell.pid())[1]).id;
  const ScopeExit end([&] { send_signal(spinner, SIGKILL); });
  RestClock clock(shell.pid());
  const auto read_after_steps = [&](int steps) {
    std::this_thread::sleep_for(steps * RestClock::kStep);
    return clock.read();
  };
  EXPECT_EQ(read_after_steps(1), Duration(0));

  send_signal(spinner, SIGSTOP);
  Duration first(0);
  // As if we had lost our own core between two looks.
  for (int look = 0; look < 300 && first == Duration(0); ++look) first = read_after_steps(2);
  EXPECT_EQ(first, RestClock::kStep);

  send_signal(spinner, SIGCONT);
  EXPECT_EQ(read_after_steps(1), first);
}

}  // namespace
}  // namespace ckpt
