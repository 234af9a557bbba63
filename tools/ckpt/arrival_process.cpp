#include "tools/ckpt/arrival_process.h"

#include <fmt/format.h>
#include <unistd.h>

#include <csignal>

#include "core/format/json_fields.h"
#include "core/os/subprocess.h"

namespace ckpt {
namespace {

std::vector<std::string> restore_command_line(const Arguments& server, const Arrival& arrival,
                                              const Path& snapshot, const Path& record) {
  constexpr std::array kIoModes = {"auto", "uring", "sync"};
  std::vector<std::string> allowed;
  for (const ErrorId id : arrival.allowed) allowed.emplace_back(to_string(id));
  const std::map<std::string, std::string> options = {
      {"--from", snapshot},
      {"--arrival", record},
      {"--wait-gpu", fmt::format("{}ms", arrival.wait_for_gpu_ms)},
      {"--netns", arrival.network},
      {"--pidfile", arrival.pid_file},
      {"--stdout", arrival.standard_output},
      {"--stderr", arrival.standard_error},
      {"--gpu", fmt::format("{}", fmt::join(arrival.gpus, ","))},
      {"--allow", fmt::format("{}", fmt::join(allowed, ","))},
      {"--signal", arrival.signal != 0 ? std::to_string(arrival.signal) : ""},
      {"--encrypt-key", server.encrypt_key_file.value_or("")},
      {"--criu", server.criu.value_or("")},
      {"--threads", server.threads != 0 ? std::to_string(server.threads) : ""},
      {"--host-mem", server.host_memory ? std::to_string(*server.host_memory) : ""},
      {"--io", kIoModes.at(static_cast<std::size_t>(server.io))}};
  std::vector<std::string> command = {own_program(), "restore", "--json", "--quiet"};
  if (arrival.clone) command.emplace_back("--clone");
  for (const auto& [name, value] : options) {
    if (!value.empty()) command.push_back(fmt::format("{}={}", name, value));
  }
  for (const KeyValue& pair : arrival.values)
    command.push_back(fmt::format("--set={}={}", pair.key, pair.value));
  return command;
}

Error error_in(const std::string& json, int status) {
  const Json result = Json::parse(json, nullptr, false);
  if (!result.is_object() || !result.contains("error")) {
    return {Outcome::kUndone, fmt::format("its `ckpt restore` ended with status {}", status),
            "See the server's log.", ErrorId::kMigrationFailed};
  }
  return {Outcome::kUndone, result["error"].value("message", ""),
          result["error"].value("remedy", ""), parse_error_id(result["error"].value("id", ""))};
}

}  // namespace

MigrationHost::Restore restore_in_subprocess(const Arguments& arguments) {
  return [&arguments](const Arrival& arrival, const Path& snapshot, const Path& record,
                      const std::function<bool()>& is_unwanted) {
    std::vector<std::string> environment;
    if (const VisibleGpus& visible = arguments.visible_gpus)
      environment.push_back(fmt::format("CUDA_VISIBLE_DEVICES={}", fmt::join(*visible, ",")));
    const OutputCapture output;
    Subprocess restore({.command = restore_command_line(arguments, arrival, snapshot, record),
                        .environment = environment,
                        .descriptors = {{1, output.fd()}, {2, STDERR_FILENO}},
                        .own_session = true});
    std::optional<int> status;
    while (!(status = restore.wait(kPollInterval))) {
      if (is_unwanted()) restore.signal(SIGTERM);
    }
    if (*status != 0) throw error_in(output.text(), *status);
  };
}

}  // namespace ckpt
