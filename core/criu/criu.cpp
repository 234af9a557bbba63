#include "core/criu/criu.h"

#include <fmt/core.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "core/base/wait.h"
#include "core/criu/dump.h"
#include "core/criu/restore.h"

namespace ckpt {
namespace {

constexpr const char* kGetCriu =
    "Install CRIU 4.2 or newer (tools/setup/fetch-criu.sh in ckpt's source fetches one), and name "
    "it with --criu or CKPT_CRIU if it is not on PATH.";

// What a short run of CRIU printed, and whether it succeeded.
std::pair<bool, std::string> ask(const Path& program, const char* argument) {
  const OutputCapture output;
  Subprocess criu({.command = {program, "--no-default-config", argument},
                   .environment = {"CRIU_CONFIG_FILE=/dev/null"},
                   .descriptors = {{1, output.fd()}, {2, output.fd()}}});
  const bool succeeded = criu.wait(std::chrono::seconds(20)) == 0;
  return {succeeded, output.text()};
}

std::string version_of(const Path& program) {
  const auto [succeeded, text] = ask(program, "--version");
  const auto words = split(text, " \n");
  const auto label = std::find(words.begin(), words.end(), "Version:");
  return succeeded && words.end() - label >= 2 ? std::string(label[1]) : "";
}

CriuProgram find_criu(const std::optional<Path>& chosen) {
  CriuProgram criu{chosen ? *chosen : usual_criu(), ""};
  if (criu.path.has_parent_path()) criu.path = std::filesystem::absolute(criu.path);
  try {
    criu.version = version_of(criu.path);
  } catch (const Error& error) {
    throw Error(Outcome::kRefused, fmt::format("CRIU is missing: {}", error.what()), kGetCriu,
                ErrorId::kCriuUnusable);
  }
  if (criu.version.empty()) {
    throw Error(Outcome::kRefused, criu.path.string() + " is not a working CRIU", kGetCriu,
                ErrorId::kCriuUnusable);
  }
  if (leading_number(criu.version).value_or(0) < 4) {
    throw Error(Outcome::kRefused,
                fmt::format("CRIU {} at {} is too old", criu.version, criu.path.string()), kGetCriu,
                ErrorId::kCriuUnusable);
  }
  return criu;
}

class InstalledCriu final : public Criu {
 public:
  explicit InstalledCriu(std::optional<Path> chosen) : chosen_(std::move(chosen)) {}

  void find_in_background() override { lookup(); }
  std::string version() override { return program().version; }

  void check_kernel() override {
    const auto [succeeded, text] = ask(program().path, "check");
    if (succeeded) return;
    throw Error(Outcome::kRefused, "CRIU cannot work on this host: " + telling_log_line(text),
                "Run as root, on a kernel with CONFIG_CHECKPOINT_RESTORE; `criu check` says more.",
                ErrorId::kCriuUnusable);
  }

  void check_dumps_sockets() override {
    const auto release = [](std::string_view text) {
      return std::pair(leading_number(text), leading_number(text.substr(text.find('.') + 1)));
    };
    utsname host{};
    ::uname(&host);
    // It asks every socket for an option that these kernels allow only for Unix sockets.
    if (release(version()) >= release("4.2") || release(host.release) < release("6.16")) return;
    throw Error(Outcome::kRefused,
                fmt::format("the job has TCP or UDP sockets, which CRIU {} cannot dump on Linux {}",
                            version(), host.release),
                kGetCriu, ErrorId::kCriuUnusable);
  }

  std::unique_ptr<CriuDump> start_dump(Pipeline& pipeline, const Path& directory,
                                       const CriuDump::Subject& subject) override {
    return start_streamed_dump(program(), pipeline, directory, subject);
  }

  std::unique_ptr<CriuRestore> start_restore(Pipeline& pipeline, const Path& directory,
                                             const CriuRestore::Subject& subject) override {
    return start_streamed_restore(program(), pipeline, directory, subject);
  }

  void check_makes_trials(pid_t root) override {
    const pid_t init = Namespaces::for_trial(root, {}, {}, {}).init();
    ::waitpid(init, nullptr, 0);
    // Within a user namespace, capabilities tell little of what CRIU may do.
    const std::string users = read_text("/proc/self/uid_map").value_or("");
    if (!users.empty() && users.find("4294967295") == std::string::npos) check_kernel();
  }

 private:
  CriuProgram program() { return lookup().get(); }

  std::shared_future<CriuProgram> lookup() {
    const std::lock_guard lock(mutex_);
    // CRIU may be installed while a server runs.
    if (!lookup_.valid() || (is_ready(lookup_) && thrown_by([this] { lookup_.get(); }))) {
      lookup_ = run_detached([chosen = chosen_] { return find_criu(chosen); });
    }
    return lookup_;
  }

  const std::optional<Path> chosen_;
  std::mutex mutex_;
  std::shared_future<CriuProgram> lookup_;
};

}  // namespace

Path usual_criu() {
  std::error_code ignored;
  const Path prefix = link_target("/proc/self/exe").parent_path().parent_path();
  std::vector<Path> candidates = {prefix / "libexec/ckpt/criu/criu"};
  const char* path = std::getenv("PATH");
  for (const std::string_view directory : split(path != nullptr ? path : "", ":")) {
    candidates.push_back(Path(directory) / "criu");
  }
  candidates.insert(candidates.end(), {"/usr/local/sbin/criu", "/usr/sbin/criu"});
  for (const Path& candidate : candidates) {
    if (::access(candidate.c_str(), X_OK) == 0 &&
        std::filesystem::canonical(candidate, ignored).filename() != "ckpt")
      return candidate;
  }
  throw Error(Outcome::kRefused, "CRIU is not installed", kGetCriu, ErrorId::kCriuUnusable);
}

std::unique_ptr<Criu> installed_criu(std::optional<Path> chosen) {
  return std::make_unique<InstalledCriu>(std::move(chosen));
}

}  // namespace ckpt
