#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "tools/ckpt/arrival_process.h"
#include "tools/ckpt/command.h"
#include "tools/ckpt/interrupts.h"
#include "tools/ckpt/metrics_file.h"
#include "tools/ckpt/supervisor.h"
#include "transport/tcp/metrics_endpoint.h"
#include "transport/tcp/server.h"

namespace ckpt {

namespace {

void run(const Services& services, const Arguments& arguments, Result& result) {
  const PeerAddress address = arguments.credentials.applied_to(*arguments.listen);
  const Path& directory = *arguments.path;
  log::show_times();
  interrupt_on(std::array{SIGINT, SIGTERM});
  ignore_signals({SIGPIPE, SIGXFSZ});

  std::optional<MigrationHost> host;
  if (arguments.allow_restore) {
    host.emplace(services,
                 MigrationHost::Options{directory, server_state_in(directory) / "migrations",
                                        arguments.visible_gpus, restore_in_subprocess(arguments),
                                        arguments.spool});
  }
  RequestHandler handler(services.disks, directory, host ? &*host : nullptr,
                         host ? &host->spools() : nullptr);
  Server server(address, handler, services.cancellation(), arguments.read_key_file.value_or(""));
  // With a file, the host's other commands show too.
  const auto gather_metrics = [&] {
    std::string own = handler.metrics().text();
    std::string all = own;
    try {
      if (!arguments.metrics_file) return own;
      update_metrics_file(*arguments.metrics_file, [&](Metrics& metrics) {
        metrics.load(own);
        all = metrics.text();
      });
    } catch (const Error& error) {
      log::note(error.what());
    }
    return all;
  };
  std::optional<MetricsEndpoint> endpoint;
  if (arguments.metrics_address) {
    const std::string name =
        endpoint.emplace(*arguments.metrics_address, gather_metrics).address().name();
    log::event(fmt::format("metrics are at http{}/metrics", name.substr(name.find(':'))));
  }
  if (arguments.credentials.insecure) {
    log::note(fmt::format(
        "with --insecure, anyone who can reach this port can read and write snapshots{}",
        host ? ", and run programs as root" : ""));
  }
  log::event(fmt::format("serving {} at {}", directory.string(), server.address().name()));
  tell_supervisor("READY=1\n");
  server.run([&] {
    if (host) host->give_up_on_old_arrivals();
    if (arguments.metrics_file) gather_metrics();
    return true;
  });
  result.text = "Stopped serving\n";
}

}  // namespace

Command serve_command() {
  return {
      "serve",
      "Store and serve snapshots for other nodes, until SIGINT or SIGTERM",
      "ckpt serve --listen :7070 --dir /nvme/snapshots --key-file /etc/ckpt/key",
      Command::Kind::kLooks,
      {{"--listen", &Arguments::listen, "With no address, all of them; with port 0, any",
        Parameter::Need::kRequired},
       {"--dir", &Arguments::path, "Where the snapshots are", Parameter::Need::kRequired},
       {"--allow-restore", &Arguments::allow_restore,
        "Accept migrations, which run as their own users"},
       {"--read-key-file", &Arguments::read_key_file, "A second key, which can only list and read"},
       {"--metrics", &Arguments::metrics_address, "Serve metrics for Prometheus here, over HTTP"}},
      run};
}

}  // namespace ckpt
