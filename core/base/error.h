#pragma once

#include <exception>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/base/error_id.h"

namespace ckpt {

/// What a failure means for the job. The values are the program's exit codes.
enum class Outcome {
  kUndone = 1,
  kUsage = 2,
  kRefused = 3,
  kDamaged = 4,
  kPaused = 5,
  kDied = 6,
  kUnknown = 7,  ///< Whether a migration took place.
};

/// Something that stands in a command's way and can be seen without touching the job.
struct Blocker {
  enum class Weight {
    kBlocks,
    kDiffers,  ///< The job would come back, but changed. The user may allow that.
    kWarns,    ///< A loss that the job must expect anyway.
  };

  int pid = 0;  ///< 0 where the host or the snapshot is at fault.
  std::string message;
  std::string remedy;
  ErrorId id = ErrorId::kOther;
  Weight weight = Weight::kBlocks;
};

/// Bad luck, as opposed to a bug: a cause for the user, and what to do about it.
class Error : public std::runtime_error {
 public:
  /// Without an `id`, it gets that of its outcome.
  Error(Outcome outcome, const std::string& message, std::string remedy,
        std::optional<ErrorId> id = {});
  /// A refusal that leads with the first of `blockers`, which must not be empty.
  explicit Error(std::vector<Blocker> blockers);

  Outcome outcome() const { return outcome_; }
  const std::string& remedy() const { return remedy_; }
  ErrorId id() const { return id_; }
  const std::vector<Blocker>& blockers() const { return blockers_; }

  /// Its message, remedy and id.
  Blocker as_blocker() const { return {0, what(), remedy_, id_}; }
  /// Its blockers, or else itself as one.
  std::vector<Blocker> causes() const {
    return blockers_.empty() ? std::vector{as_blocker()} : blockers_;
  }

  /// The same cause with another meaning for the job.
  Error as(Outcome outcome) const;

 private:
  Outcome outcome_;
  std::string remedy_;
  ErrorId id_;
  std::vector<Blocker> blockers_;
};

/// "Cannot `action`: <errno text>", with the usual remedy for that errno.
Error os_error(const std::string& action, int error_number);

/// A snapshot's `file` is not what was written.
Error damage(const std::string& file, const std::string& problem);

/// The exception in flight as an Error. Call only from a catch block.
Error current_error();

/// Runs `work`, and returns what it has thrown, if anything.
std::exception_ptr thrown_by(const auto& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace ckpt
