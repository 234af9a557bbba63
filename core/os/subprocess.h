#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/base/file.h"
#include "core/base/units.h"

namespace ckpt {

/// A program that we started. If it still runs when this is destroyed, it is killed and reaped.
class Subprocess {
 public:
  struct Options {
    std::vector<std::string> command;      ///< The program is looked for on PATH.
    std::vector<std::string> environment;  ///< NAME=value, in addition to ours.
    std::map<int, int> descriptors;        ///< Its number to ours. 0 to 2 default to /dev/null.
    Path directory;
    bool own_session = false;
  };

  explicit Subprocess(const Options& options);
  ~Subprocess();

  pid_t pid() const { return pid_; }
  /// Readable once the program has ended.
  int exit_fd() const { return handle_.get(); }

  /// Its exit status, or 128 plus the signal that ended it; nothing if it outlasts `patience`.
  std::optional<int> wait(Duration patience);
  /// Any thread may call this.
  void signal(int number) const;
  /// Kills and reaps it.
  void kill();
  /// Lets it outlive this object.
  void disown() { status_ = 0; }

 private:
  pid_t pid_ = 0;
  UniqueFd handle_;
  std::optional<int> status_;
};

/// Takes a program's output, however much, without anyone reading meanwhile.
class OutputCapture {
 public:
  OutputCapture();
  int fd() const { return file_.get(); }
  std::string text() const;

 private:
  UniqueFd file_;
};

/// An exit status as a shell would report it.
int shell_status(int wait_status);

/// Waits until `fd` can be read or has hung up, for `patience` at most.
bool wait_readable(int fd, Duration patience);

/// A path by which other programs can start this one. If its file was deleted or replaced, the path
/// is good only in our PID namespace and while this process lives.
Path own_program();

}  // namespace ckpt
