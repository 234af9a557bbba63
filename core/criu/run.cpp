#include "core/criu/run.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <protozero/pbf_reader.hpp>

#include "core/base/log.h"
#include "core/base/wait.h"
#include "core/process/sockets.h"
#include "core/os/unix_socket.h"

namespace ckpt {
namespace {

constexpr const char* kHookVariable = "CKPT_CRIU_HOOKS";
constexpr const char* kProgramVariable = "CKPT_CRIU_HOOK_PROGRAM";
constexpr const char* kHookSocket = "hook.sock";
constexpr const char* kLogName = "criu.log";
constexpr const char* kGetCriu =
    "Install CRIU 4.2 or newer (tools/setup/fetch-criu.sh in ckpt's source fetches one), and name "
    "it with --criu or CKPT_CRIU if it is not on PATH.";

Path usual_criu() {
  std::error_code ignored;
  const Path prefix =
      std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path().parent_path();
  std::vector<Path> candidates = {prefix / "libexec/ckpt/criu/criu"};
  const char* path = std::getenv("PATH");
  for (const std::string_view directory : split(path != nullptr ? path : "", ":")) {
    candidates.push_back(Path(directory) / "criu");
  }
  candidates.insert(candidates.end(), {"/usr/local/sbin/criu", "/usr/sbin/criu"});
  for (const Path& candidate : candidates) {
    if (::access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  throw Error(Outcome::kRefused, "CRIU is not installed", kGetCriu);
}

// What a short run of CRIU printed, and whether it succeeded.
std::pair<bool, std::string> ask(const Path& program, const char* argument) {
  const OutputCapture output;
  Subprocess criu(
      {.command = {program, argument}, .descriptors = {{1, output.fd()}, {2, output.fd()}}});
  const bool succeeded = criu.wait(std::chrono::seconds(20)) == 0;
  return {succeeded, output.text()};
}

std::string version_of(const Path& program) {
  const auto [succeeded, text] = ask(program, "--version");
  const auto words = split(text, " \n");
  const auto label = std::find(words.begin(), words.end(), "Version:");
  return succeeded && words.end() - label >= 2 ? std::string(label[1]) : "";
}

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

CriuProgram find_criu(const std::optional<Path>& chosen) {
  CriuProgram criu{chosen ? *chosen : usual_criu(), ""};
  if (criu.path.has_parent_path()) criu.path = std::filesystem::absolute(criu.path);
  try {
    criu.version = version_of(criu.path);
  } catch (const Error& error) {
    throw Error(Outcome::kRefused, fmt::format("CRIU is missing: {}", error.what()), kGetCriu);
  }
  if (criu.version.empty()) {
    throw Error(Outcome::kRefused, criu.path.string() + " is not a working CRIU", kGetCriu);
  }
  if (leading_number(criu.version).value_or(0) < 4) {
    throw Error(Outcome::kRefused,
                fmt::format("CRIU {} at {} is too old", criu.version, criu.path.string()),
                kGetCriu);
  }
  return criu;
}

void check_criu_dumps_sockets(const CriuProgram& program) {
  const auto release = [](std::string_view text) {
    return std::pair(leading_number(text), leading_number(text.substr(text.find('.') + 1)));
  };
  utsname host{};
  ::uname(&host);
  // It asks every socket for an option that these kernels allow only for Unix sockets.
  if (release(program.version) >= release("4.2") || release(host.release) < release("6.16")) return;
  throw Error(Outcome::kRefused,
              fmt::format("the job has TCP or UDP sockets, which CRIU {} cannot dump on Linux {}",
                          program.version, host.release),
              kGetCriu);
}

void check_criu_works(const CriuProgram& program) {
  const auto [succeeded, text] = ask(program.path, "check");
  if (succeeded) return;
  throw Error(Outcome::kRefused, "CRIU cannot work on this host: " + telling_log_line(text),
              "Run as root, on a kernel with CONFIG_CHECKPOINT_RESTORE; `criu check` says more.");
}

std::optional<int> run_as_criu_hook() {
  const char* hooks = std::getenv(kHookVariable);
  const char* action = std::getenv("CRTOOLS_SCRIPT_ACTION");
  if (hooks == nullptr || action == nullptr) return std::nullopt;
  const auto wanted = split(hooks, ",");
  if (std::find(wanted.begin(), wanted.end(), action) == wanted.end()) return 0;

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

  // The plugin directory is ours and has none: only one party may drive the GPU.
  Subprocess::Options start{
      .command = {program.path, dump ? "dump" : "restore", "--no-default-config", "--stream",
                  "--images-dir", ".", "--libdir", directory_, "--action-script",
                  make_action_script(directory_), "--manage-cgroups=ignore", "--file-locks",
                  "--network-lock=skip",
                  options.keeps_connections ? "--tcp-established" : "--tcp-close"},
      .environment = {fmt::format("{}={}", kHookVariable, options.hooks),
                      fmt::format("{}={}", kProgramVariable, own_program().string())},
      .descriptors = options.descriptors,
      .directory = directory_,
      // Out of reach of the terminal's signals.
      .own_session = true};
  if (log::is_verbose()) start.command.emplace_back("-v3");
  start.command.insert(start.command.end(), options.arguments.begin(), options.arguments.end());
  start.descriptors[1] = start.descriptors[2] = log.get();
  namespaces.run([&] {
    if (!has_loopback()) {
      throw Error(Outcome::kRefused, "the job's loopback interface is down, and CRIU needs it",
                  "Run `ip link set lo up` in that network namespace.");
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
                "Use CRIU 4.1 or 4.2.");
  }
  return {Event::Kind::kFile, *name};
}

void CriuRun::answer(bool exists) {
  // A length, then the protobuf message {1: exists}.
  const std::array<std::uint8_t, 6> reply = {2, 0, 0, 0, 0x08, static_cast<std::uint8_t>(exists)};
  write_all(stream_.get(), bytes_of(reply), "to CRIU");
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

Error CriuRun::failure() const {
  const std::string log = read_text(directory_ / kLogName).value_or("");
  for (const std::string_view line : split(log, "\n")) log::detail(fmt::format("criu: {}", line));
  const std::string line = telling_log_line(log);
  return {Outcome::kUndone,
          fmt::format("CRIU could not {} the job: {}",
                      direction_ == Direction::kDump ? "dump" : "restore",
                      line.empty() ? "it ended without saying why" : line),
          "That line names what is in the way; --verbose prints CRIU's whole log."};
}

std::string telling_log_line(std::string_view log) {
  // The first error is the cause; the later ones are its callers giving up.
  for (const std::string_view line : split(log, "\n")) {
    const std::size_t error = line.find("Error (");
    const auto has = [&](const char* text) { return line.find(text) != std::string_view::npos; };
    // CRIU goes on after these two, which most containers cause.
    if (error == std::string_view::npos || has("RLIMIT_NOFILE") || has("Unable to create tun"))
      continue;
    return std::string(line.substr(error));
  }
  const auto lines = split(log, "\n");
  return lines.empty() ? "" : std::string(lines.back());
}

std::optional<std::string> parse_file_request(Bytes message) {
  try {
    protozero::pbf_reader request(reinterpret_cast<const char*>(message.data()), message.size());
    if (request.next(1, protozero::pbf_wire_type::length_delimited)) return request.get_string();
  } catch (const protozero::exception&) {
    // as if it named no file
  }
  return std::nullopt;
}

}  // namespace ckpt
