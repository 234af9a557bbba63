#include "tools/service/arbitrate.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/policy/arbiter/arbiter_server.h"
#include "core/tracker/parking/meeting.h"
#include "tools/service/interrupts.h"
#include "tools/service/metrics_file.h"
#include "tools/service/systemd.h"

namespace ckpt::service {
namespace {

ArbiterServer::Count count_in(const std::optional<Path>& file) {
  return [file](const std::function<void(Metrics&)>& change) {
    if (file) log::if_fails(log::note, [&] { update_metrics_file(*file, change); });
  };
}

}  // namespace

void arbitrate(const Arbitrate& verb, const Settings& settings, const Cancellation& cancellation) {
  log::show_times();
  interrupt_on(std::array{SIGINT, SIGTERM});
  const Path socket = verb.socket.value_or(parking::Meeting(0, std::getenv).host_socket.data());
  ArbiterServer server(socket, ArbiterServer::Scope::kHost, count_in(settings.metrics_file));
  log::event("sharing this host's GPUs at " + socket.string());
  tell_systemd("READY=1\n");
  server.run(cancellation);
}

std::optional<int> run_as_own_arbiter() {
  const Path directory = setting(parking::variable::kArbiterOf);
  if (directory.empty()) return std::nullopt;
  // A job has started it, and it must keep nothing of the job's.
  ::closefrom(0);
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) try_open("/dev/null", O_RDWR).release();
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
  ::prctl(PR_SET_NAME, parking::kArbiterName);
  if (::chdir("/") != 0 || !parking::make_own_directory(directory.c_str())) return 1;
  ArbiterServer(directory / parking::kSocketName, ArbiterServer::Scope::kUser,
                count_in(directory / "metrics.prom"))
      .run(Cancellation());
  return 0;
}

}  // namespace ckpt::service
