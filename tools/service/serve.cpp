#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "tools/service/arrival.h"
#include "tools/service/execute.h"
#include "tools/service/interrupts.h"
#include "tools/service/metrics_file.h"
#include "tools/service/systemd.h"
#include "transport/tcp/metrics_endpoint.h"
#include "transport/tcp/server.h"

namespace ckpt::service {

void serve(const Wiring& wiring, const Serve& verb) {
  const PeerAddress address = wiring.settings.credentials.applied_to(verb.listen);
  const Path& directory = verb.directory;
  log::show_times();
  interrupt_on(std::array{SIGINT, SIGTERM});
  ignore_signals({SIGPIPE, SIGXFSZ});

  std::optional<MigrationHost> host;
  if (verb.allows_restore) {
    host.emplace(wiring,
                 MigrationHost::Options{directory, server_state_in(directory) / "migrations",
                                        restore_in_subprocess(wiring.settings),
                                        fill_in_subprocess(wiring.settings)});
  }
  RequestHandler handler(wiring.disks, directory, host ? &*host : nullptr,
                         host ? &host->spools() : nullptr);
  Server server(address, handler, wiring.cancellation(), verb.read_key_file.value_or(""));
  // With a file, the host's other commands show too.
  const auto gather_metrics = [&] {
    std::string own = handler.metrics().text();
    std::string all = own;
    if (!wiring.settings.metrics_file) return own;
    log::if_fails(log::note, [&] {
      update_metrics_file(*wiring.settings.metrics_file, [&](Metrics& metrics) {
        metrics.load(own);
        all = metrics.text();
      });
    });
    return all;
  };
  std::optional<MetricsEndpoint> endpoint;
  if (verb.metrics_address) {
    const std::string name =
        endpoint.emplace(*verb.metrics_address, gather_metrics).address().name();
    log::event(fmt::format("metrics are at http{}/metrics", name.substr(name.find(':'))));
  }
  if (wiring.settings.credentials.insecure) {
    log::note(fmt::format(
        "with --insecure, anyone who can reach this port can read and write snapshots{}",
        host ? ", and run programs as root" : ""));
  }
  log::event(fmt::format("serving {} at {}", directory.string(), server.address().name()));
  tell_systemd("READY=1\n");
  server.run([&] {
    if (host) host->give_up_on_old_arrivals();
    if (wiring.settings.metrics_file) gather_metrics();
    return true;
  });
}

}  // namespace ckpt::service
