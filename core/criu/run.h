#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/error.h"
#include "core/os/namespaces.h"
#include "core/os/procfs.h"
#include "core/os/subprocess.h"

namespace ckpt {

struct CriuProgram {
  Path path;
  std::string version;
};

/// CRIU starts this program again as its action script. If that is why it runs, this does the
/// script's job and returns its exit status.
std::optional<int> run_as_criu_hook();

/// One run of CRIU with its images streamed: the process, its requests for files, and the points
/// at which it waits for our word. If we die, it gives up at the next such point.
class CriuRun {
 public:
  enum class Direction { kDump, kRestore };

  struct Options {
    Direction direction = Direction::kDump;
    Path directory;  ///< Private and empty, for sockets and the log.
    std::vector<std::string> arguments;
    std::string hooks;  ///< The actions to wait at, separated by commas.
    std::map<int, int> descriptors;
    bool keeps_connections = false;
    std::vector<std::string> environment;
  };

  struct Event {
    enum class Kind { kNothing, kFile, kHook, kExit };
    Kind kind = Kind::kNothing;
    std::string name;
  };

  CriuRun(const CriuProgram& program, const Options& options, const Namespaces& namespaces);

  /// Waits for one poll interval at most.
  Event next_event();
  /// After kFile, on restore only: whether the file exists.
  void answer(bool exists);
  /// After kFile, unless the answer was no: our end of the file's pipe.
  UniqueFd take_pipe();
  /// After kHook: lets CRIU go on.
  void proceed();
  /// Makes every further request and hook fail.
  void hang_up();

  /// Prints its log, under --verbose.
  void show_log() const;
  /// Why CRIU failed, in the words of its log.
  Error failure() const;
  Subprocess& process() { return *process_; }
  ProcessId id() const;

 private:
  Event read_request();

  Direction direction_;
  Path directory_;
  UniqueFd stream_listener_;
  UniqueFd stream_;
  UniqueFd hook_listener_;
  UniqueFd hook_;
  std::optional<Subprocess> process_;
};

/// Kills the CRIU that restores from `directory`, and all that it has half built, and waits for
/// their end. It finds them even if CRIU has died and left them waiting for ever.
void end_criu_and_its_work(const Path& directory);

/// The line of a CRIU log that best explains a failure; empty if there is none.
std::string telling_log_line(std::string_view log);

/// The file name in one request of CRIU's streaming protocol.
std::optional<std::string> parse_file_request(Bytes message);

}  // namespace ckpt
