#include "core/criu/run.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdlib>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/criu/image.h"
#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

constexpr const char* kHookVariable = "CKPT_CRIU_HOOKS";
constexpr const char* kProgramVariable = "CKPT_CRIU_HOOK_PROGRAM";
constexpr const char* kHookSocket = "hook.sock";
constexpr const char* kLogName = "criu.log";

// CRIU runs its action script about ten times, and a shell starts ten times as fast as ckpt.
Path make_action_script(const Path& directory) {
  Path script = directory / "action";
  replace_text(
      script,
      fmt::format("#!/bin/sh\ncase ,${}, in *,$CRTOOLS_SCRIPT_ACTION,*) exec \"${}\";; esac\n",
                  kHookVariable, kProgramVariable),
      false, 0700);
  const bool can_run = ::access(script.c_str(), X_OK) == 0 && ::access("/bin/sh", X_OK) == 0;
  return can_run ? script : own_program();
}

}  // namespace

std::optional<int> run_as_criu_hook() {
  const char* hooks = std::getenv(kHookVariable);
  const char* action = std::getenv("CRTOOLS_SCRIPT_ACTION");
  if (hooks == nullptr || action == nullptr) return std::nullopt;
  if (std::ranges::count(split(hooks, ","), action) == 0) return 0;

  const UniqueFd socket = connect_here(kHookSocket);
  char word = 0;
  const bool proceed = socket && ::write(socket.get(), action, std::strlen(action)) > 0 &&
                       ::read(socket.get(), &word, 1) == 1;
  return proceed ? 0 : 1;
}

CriuRun::CriuRun(const CriuProgram& program, const Options& options, const Namespaces& namespaces)
    : direction_(options.direction), directory_(options.directory) {
  const bool dump = direction_ == Direction::kDump;
  stream_listener_ = listen_in(directory_, dump ? "streamer-capture.sock" : "streamer-serve.sock");
  hook_listener_ = listen_in(directory_, kHookSocket);
  const UniqueFd log = open_file(directory_ / kLogName, O_WRONLY | O_CREAT | O_APPEND);

  // The plugin directory is ours, and lacks NVIDIA's: only one party may drive the GPU.
  Subprocess::Options start{
      .command = {program.path, dump ? "dump" : "restore", "--no-default-config", "--stream",
                  "--images-dir", ".", "--libdir", directory_, "--action-script",
                  make_action_script(directory_), "--manage-cgroups=ignore", "--file-locks",
                  "--network-lock=skip",
                  options.keeps_connections ? "--tcp-established" : "--tcp-close"},
      // That variable counts in spite of --no-default-config.
      .environment = {"CRIU_CONFIG_FILE=/dev/null",
                      fmt::format("{}={}", kHookVariable, options.hooks),
                      fmt::format("{}={}", kProgramVariable, own_program().string())},
      .descriptors = options.descriptors,
      .directory = directory_,
      // Out of reach of the terminal's signals.
      .own_session = true};
  if (log::is_verbose()) start.command.emplace_back("-v3");
  start.command.insert(start.command.end(), options.arguments.begin(), options.arguments.end());
  std::ranges::copy(options.environment, std::back_inserter(start.environment));
  start.descriptors[1] = start.descriptors[2] = log.get();
  namespaces.run([&] {
    if (!has_loopback()) {
      throw Error(Outcome::kRefused, "the loopback interface is down, and CRIU needs it",
                  "Run `ip link set lo up` in the job's network namespace, or for a container in "
                  "its engine's.",
                  ErrorId::kNetworkUnusable);
    }
    process_.emplace(start);
  });
}

CriuRun::Event CriuRun::next_event() {
  std::array<pollfd, 4> watched = {{{stream_listener_.get(), POLLIN, 0},
                                    {stream_.get(), POLLIN, 0},
                                    {hook_listener_.get(), POLLIN, 0},
                                    {process_->exit_fd(), POLLIN, 0}}};
  ::poll(watched.data(), watched.size(), static_cast<int>(kPollInterval.count()));
  // In this order, so that every request is seen before the hook or the exit that follows it.
  if (watched[0].revents != 0) {
    stream_ = accept_from(stream_listener_.get());
    stream_listener_.reset();
    return {};
  }
  if (watched[1].revents != 0) return read_request();
  if (watched[2].revents != 0) {
    hook_ = accept_from(hook_listener_.get());
    std::array<char, 64> action{};
    if (::read(hook_.get(), action.data(), action.size() - 1) <= 0) return {};
    return {Event::Kind::kHook, action.data()};
  }
  return {watched[3].revents != 0 ? Event::Kind::kExit : Event::Kind::kNothing, ""};
}

CriuRun::Event CriuRun::read_request() {
  std::array<std::byte, 512> message{};
  const std::string what = "CRIU's request";
  if (read_up_to(stream_.get(), MutableBytes(message).first(4), what) < 4) {
    stream_.reset();
    return {};
  }
  const MutableBytes body = MutableBytes(message).first(
      std::min<std::size_t>(load<std::uint32_t>(message), message.size()));
  const auto name = parse_file_request(body.first(read_up_to(stream_.get(), body, what)));
  if (!name) {
    throw Error(Outcome::kUndone, "CRIU sent a request that ckpt does not understand",
                "Use CRIU 4.1 or 4.2.", ErrorId::kCriuFailed);
  }
  return {Event::Kind::kFile, *name};
}

void CriuRun::answer(bool exists) {
  using Reply = criu_image::ImgStreamerReplyEntry;
  std::string message;
  protozero::pbf_builder<Reply>(message).add_bool(Reply::kExists, exists);
  std::vector<std::byte> reply;
  criu_image::append_entry(reply, text_bytes(message));
  write_all(stream_.get(), reply, "to CRIU");
}

UniqueFd CriuRun::take_pipe() { return receive_descriptor(stream_.get()); }

void CriuRun::proceed() {
  // If CRIU has gone, its exit is the next event.
  ::send(hook_.get(), "y", 1, MSG_NOSIGNAL);
  hook_.reset();
}

void CriuRun::hang_up() {
  for (UniqueFd* fd : {&stream_listener_, &stream_, &hook_listener_, &hook_}) fd->reset();
}

ProcessId CriuRun::id() const { return status_or_blank(process_->pid()).id; }

void CriuRun::show_log() const {
  for (const std::string& line : lines_of(directory_ / kLogName)) log::detail("criu: " + line);
}

Error CriuRun::failure() const {
  show_log();
  const std::string line = telling_log_line(read_text(directory_ / kLogName).value_or(""));
  if (line.ends_with("Unable to create a thread: -17") ||
      (line.find("Can't fork for") != std::string::npos && line.ends_with("File exists"))) {
    return {Outcome::kUndone, "another program took one of the job's PIDs during the restore",
            "Restore it again: it then gets a PID namespace if it needs one.",
            ErrorId::kCriuFailed};
  }
  return {Outcome::kUndone,
          fmt::format("CRIU could not {} the job: {}",
                      direction_ == Direction::kDump ? "dump" : "restore",
                      line.empty() ? "it ended without saying why" : line),
          "That line names what is in the way; --verbose prints CRIU's whole log.",
          ErrorId::kCriuFailed};
}

void end_criu_and_its_work(const Path& directory) {
  struct stat log {};
  if (::stat((directory / kLogName).c_str(), &log) != 0) return;
  // Each process that CRIU makes writes to its log until it is complete.
  const auto is_log = [&](const OpenFile& file) {
    return inode_of(file.status) == inode_of(log) && (file.flags & O_APPEND) != 0;
  };
  const auto are_gone = [&] {
    bool found = false;
    for (const pid_t pid : all_processes()) {
      const std::optional<ProcessStatus> status = process_status(pid);
      if (!status || pid == ::getpid() || std::ranges::none_of(open_files_of(pid), is_log))
        continue;
      send_signal(status->id, SIGKILL);
      found = true;
    }
    return !found;
  };
  poll_until(are_gone, "a half-built job to end", Cancellation(), Duration(1));
}

std::string telling_log_line(std::string_view log) {
  std::string_view last;
  for (const std::string_view line : split(log, "\n")) {
    const auto has = [&](const char* text) { return line.find(text) != std::string_view::npos; };
    // CRIU goes on after these two, which most containers cause.
    if (has("RLIMIT_NOFILE") || has("Unable to create tun")) continue;
    // The first error is the cause; the later ones are its callers giving up.
    if (has("Error (")) return std::string(line.substr(line.find("Error (")));
    last = line;
  }
  return std::string(last);
}

std::optional<std::string> parse_file_request(Bytes message) {
  try {
    using Request = criu_image::ImgStreamerRequestEntry;
    protozero::pbf_message<Request> request(reinterpret_cast<const char*>(message.data()),
                                            message.size());
    if (request.next(Request::kFilename, protozero::pbf_wire_type::length_delimited)) {
      return request.get_string();
    }
  } catch (const protozero::exception&) {
    // as if it named no file
  }
  return std::nullopt;
}

}  // namespace ckpt
