#include "tools/oci/runc.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/base/scope_exit.h"
#include "core/base/wait.h"
#include "core/format/json_fields.h"
#include "core/os/subprocess.h"
#include "tools/oci/criu_stand_in.h"
#include "tools/oci/tenants.h"

namespace ckpt {
namespace {

// So that runc finds the stand-in for CRIU.
std::string path_with_stand_in() {
  const Path helpers = own_program().parent_path().parent_path() / "libexec/ckpt/bin";
  return fmt::format("{}:{}", helpers.string(), setting("PATH"));
}

}  // namespace

ContainerStreams::ContainerStreams(const Path& log) {
  const UniqueFd file = open_file(log, O_WRONLY | O_APPEND | O_CREAT);
  const UniqueFd null = open_file("/dev/null", O_RDONLY);
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    kept_.at(fd) = UniqueFd(::fcntl(fd, F_DUPFD_CLOEXEC, 0));
    if (!kept_.at(fd)) throw os_error("keep the container's streams", errno);
    ::dup2(fd == STDIN_FILENO ? null.get() : file.get(), fd);
  }
}

ContainerStreams::~ContainerStreams() {
  for (int fd = 0; fd <= STDERR_FILENO; ++fd) {
    if (kept_.at(fd)) ::dup2(kept_.at(fd).get(), fd);
  }
}

RuncCall::RuncCall(std::span<char*> words) : all_(words.begin(), words.end()) {
  const std::string chosen = setting("CKPT_RUNC");
  all_[0] = chosen.empty() ? "runc" : chosen;
  const Words with_value = {"--root", "--log", "--log-format", "--criu", "--rootless"};
  while (verb_at_ < all_.size() && all_[verb_at_].starts_with('-'))
    verb_at_ += 1 + std::ranges::count(with_value, all_[verb_at_]);
  bundle_ = std::filesystem::absolute(option("--bundle").empty() ? "." : option("--bundle"));
  gpu_runtime_ = trimmed(read_text(node_settings_directory() / "gpu-runtime").value_or(""));
}

std::string RuncCall::option(const std::string& name) const {
  for (std::size_t i = 1; i + 1 < all_.size(); ++i) {
    if (all_[i] == name) return all_[i + 1];
    if (all_[i].starts_with(name + "=")) return all_[i].substr(name.size() + 1);
  }
  return "";
}

const std::string& RuncCall::container() const {
  const bool has_signal = verb() == "kill" && all_.size() > verb_at_ + 2;
  return all_[all_.size() - (has_signal ? 2 : 1)];
}

RuncCall::Words RuncCall::before_verb() const {
  return {all_.begin(), all_.begin() + static_cast<std::ptrdiff_t>(verb_at_)};
}

RuncCall::Words RuncCall::with(const Words& verb) const {
  Words command = before_verb();
  command.insert(command.end(), verb.begin(), verb.end());
  command.push_back(container());
  return command;
}

RuncCall::Words RuncCall::as_given() const {
  Words command = all_;
  if (verb() == "create" && !gpu_runtime_.empty()) command[0] = gpu_runtime_;
  return command;
}

void RuncCall::pass_on() const {
  ::setenv("PATH", path_with_stand_in().c_str(), 1);
  Words command = as_given();
  std::vector<char*> pointers;
  for (std::string& word : command) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  ::execvp(pointers[0], pointers.data());
  throw os_error("run " + command[0], errno);
}

bool RuncCall::run(const Words& command, std::map<int, int> descriptors) const {
  Subprocess process({.command = command,
                      .environment = {"PATH=" + path_with_stand_in()},
                      .descriptors = std::move(descriptors)});
  for (;;) {
    if (const std::optional<int> status = process.wait(kPollInterval)) return *status == 0;
  }
}

Error RuncCall::failure() const {
  const std::vector<std::string> lines = lines_of(option("--log"));
  const auto last = nlohmann::json::parse(lines.empty() ? "" : lines.back(), nullptr, false);
  return {Outcome::kUndone, last.is_object() ? last.value("msg", "") : "runc failed",
          "See containerd's log."};
}

RuncCall::State RuncCall::state() const {
  const OutputCapture output;
  run(with({"state"}), {{1, output.fd()}});
  const nlohmann::json state = nlohmann::json::parse(output.text(), nullptr, false);
  if (!state.is_object()) return {};
  const pid_t pid = state.value("pid", 0);
  return {state.value("status", ""),
          {pid, status_or_blank(pid).id.start_time},
          state.value("bundle", "")};
}

void RuncCall::order(const Words& verb) const {
  if (!run(with(verb), {{2, 2}})) throw failure();
}

void RuncCall::create(const ContainerStreams& streams) const {
  if (!run(as_given(), {{0, streams[0]}, {1, streams[1]}, {2, streams[2]}})) throw failure();
}

void RuncCall::amend_spec() {
  if (gpu_runtime_.empty()) return;
  Words command = with({"create", "--bundle", bundle_});
  command[0] = std::exchange(gpu_runtime_, "");
  if (!run(command, {{2, 2}})) throw failure();
  order({"delete", "--force"});
}

service::Result RuncCall::restore(const ContainerStreams& streams, const std::string& location,
                                  const std::vector<std::uint64_t>& members,
                                  const std::optional<Seat>& seat) const {
  if (!option("--console-socket").empty()) {
    return {.error = Error(Outcome::kRefused, "a container with a terminal cannot be restored",
                           "Leave `tty: true` out.", ErrorId::kContainerMismatch)};
  }
  const Path images = bundle_ / PodRestore::kDirectory;
  make_private_directory(images);
  const ScopeExit tidy([&] { remove_tree(images); });
  replace_text(images / "descriptors.json", R"(["/dev/null", "/dev/null", "/dev/null"])");
  replace_text(images / PodRestore::kLocation, location);
  replace_text(images / PodRestore::kMembers, fmt::format("{}", fmt::join(members, "\n")));
  replace_text(images / PodRestore::kErrors, fmt::format("{} {}", ::getpid(), streams[2]));
  if (seat) replace_text(images / PodRestore::kSeat, to_json_value(*seat).dump());
  Words command = before_verb();
  command.insert(command.end(),
                 {"restore", "--detach", "--image-path", images, "--work-path", images});
  command.insert(command.end(), all_.begin() + static_cast<std::ptrdiff_t>(verb_at_) + 1,
                 all_.end());
  const bool is_restored = run(command, {{0, streams[0]}, {1, streams[1]}, {2, 2}});
  service::Result result = service::unpack(read_text(images / PodRestore::kResult).value_or(""))
                               .value_or(service::Result());
  if (!is_restored && !result.error) result.error = failure();
  return result;
}

}  // namespace ckpt
