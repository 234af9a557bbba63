#include "tools/service/arrival.h"

#include <fmt/core.h>
#include <unistd.h>

#include <csignal>

#include "core/base/log.h"
#include "core/format/json_fields.h"
#include "core/os/subprocess.h"
#include "tools/service/service.h"

namespace ckpt {

static auto names(IoMode /*mode*/) { return std::array{"auto", "uring", "sync"}; }

}  // namespace ckpt

namespace ckpt::service {
namespace {

constexpr const char* kArrivalVariable = "CKPT_ARRIVAL";

struct Order {
  Arrival arrival;
  Path snapshot;
  Path record;
  Settings settings;
};

template <typename Visit>
void fields(Order& order, Visit visit) {
  visit("arrival", order.arrival);
  visit("snapshot", order.snapshot);
  visit("record", order.record);
  visit("threads", order.settings.threads);
  visit("host_memory", order.settings.host_memory);
  visit("io", order.settings.io);
  visit("criu", order.settings.criu);
  visit("encrypt_key_file", order.settings.encrypt_key_file);
  visit("visible_gpus", order.settings.visible_gpus);
}

Result restore_arrival(Order order) {
  // The source could not follow this host's links.
  RestoreOptions& options = order.arrival.options;
  for (std::optional<Path>* path :
       {&options.pid_file, &options.network, &options.redirections.standard_output,
        &options.redirections.standard_error}) {
    if (*path) *path = parse_path(**path).value_or(**path);
  }
  Request request{
      RestoreJob{order.arrival.options, {}, {.directory = order.snapshot}, Arriving{order.record}},
      order.settings};
  request.settings.wait_for_gpu = order.arrival.wait_for_gpu;
  request.settings.allowed = order.arrival.allowed;
  try {
    request.apply_environment();
  } catch (const Error& error) {
    return {.error = error};
  }
  return run(request);
}

}  // namespace

MigrationHost::Restore restore_in_subprocess(const Settings& settings) {
  return [&settings](const Arrival& arrival, const Path& snapshot, const Path& record,
                     const std::function<bool()>& is_unwanted) {
    const OutputCapture order;
    write_all(order.fd(),
              text_bytes(to_json_value(Order{arrival, snapshot, record, settings}).dump()),
              "the request for a restore");
    const OutputCapture answer;
    Subprocess helper({.command = {own_program()},
                       .environment = {fmt::format("{}=1", kArrivalVariable)},
                       .descriptors = {{0, order.fd()}, {1, answer.fd()}, {2, STDERR_FILENO}},
                       .own_session = true});
    std::optional<int> status;
    while (!(status = helper.wait(kPollInterval))) {
      if (is_unwanted()) helper.signal(SIGTERM);
    }
    const std::optional<Result> result = unpack(answer.text());
    if (!result) {
      throw Error(Outcome::kUndone, fmt::format("its restore ended with status {}", *status),
                  "See the server's log.", ErrorId::kMigrationFailed);
    }
    if (!result->error) return;
    const Error& error = *result->error;
    for (const Blocker& cause : error.causes()) log::error(cause.message, cause.remedy);
    throw Error(Outcome::kUndone, error.what(), error.remedy(), error.id());
  };
}

std::optional<int> run_as_arrival() {
  if (setting(kArrivalVariable).empty()) return std::nullopt;
  ::unsetenv(kArrivalVariable);
  log::set_level(log::Level::kQuiet);
  const Result result = restore_arrival(parse_as<Order>(read_text("/proc/self/fd/0").value_or("")));
  write_all(STDOUT_FILENO, text_bytes(pack(result)), "the result of a restore");
  return result.exit_code();
}

}  // namespace ckpt::service
