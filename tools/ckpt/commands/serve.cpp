#include <fmt/core.h>

#include <csignal>

#include "core/base/log.h"
#include "tools/ckpt/command.h"
#include "tools/ckpt/migration_host.h"
#include "tools/ckpt/supervisor.h"
#include "transport/server.h"

namespace ckpt {

namespace {

void run(const Context& context, const Arguments& arguments, Result& result) {
  const PeerAddress address = arguments.credentials.applied_to(*arguments.listen);
  const Path& directory = *arguments.path;
  struct sigaction action {};
  action.sa_flags = SA_RESTART;
  action.sa_handler = [](int /*signal*/) { request_interrupt(); };
  for (const int signal : {SIGINT, SIGTERM}) ::sigaction(signal, &action, nullptr);
  action.sa_handler = SIG_IGN;
  for (const int signal : {SIGPIPE, SIGXFSZ}) ::sigaction(signal, &action, nullptr);

  std::optional<MigrationHost> host;
  if (arguments.allow_restore)
    host.emplace(context, directory, server_state_in(directory) / "migrations");
  Service service(context.storage, directory, host ? &*host : nullptr);
  Server server(address, service);
  if (arguments.credentials.insecure) {
    log::note(fmt::format(
        "with --insecure, anyone who can reach this port can read and write snapshots{}",
        host ? ", and run programs as root" : ""));
  }
  log::event(fmt::format("serving {} at {}", directory.string(), server.address().name()));
  tell_supervisor("READY=1\n");
  server.run([&] {
    if (host) host->give_up_on_old_arrivals();
    return true;
  });
  result.text = "Stopped serving\n";
}

}  // namespace

Command serve_command() {
  return {"serve",
          "Store and serve snapshots for other nodes, until SIGINT or SIGTERM",
          "ckpt serve --listen :7070 --dir /nvme/snapshots --key-file /etc/ckpt/key",
          Command::Kind::kLooks,
          {{"--listen", &Arguments::listen, "With no address, all of them; with port 0, any",
            Parameter::Need::kRequired},
           {"--dir", &Arguments::path, "Where the snapshots are", Parameter::Need::kRequired},
           {"--allow-restore", &Arguments::allow_restore,
            "Accept migrations, which run as their own users"}},
          run};
}

}  // namespace ckpt
