#include "core/base/error.h"

#include <fmt/core.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace ckpt {
namespace {

const char* remedy_for(int error_number) {
  switch (error_number) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return "Free some space there, or choose another place.";
    case EACCES:
    case EPERM:
      return "Run ckpt as root, or as a user with access to it.";
    case ENOENT:
    case ENOTDIR:
      return "Check the path.";
    case EROFS:
      return "Choose a writable file system.";
    case EIO:
      return "Check the device (see dmesg), or choose another one.";
    case ENOMEM:
      return "Free some memory, or raise the cgroup's memory limit.";
    case EMFILE:
    case ENFILE:
      return "Raise the limit on open files (ulimit -n).";
    case ESRCH:
      return "Check that the job is still running.";
    default:
      return "Try again with --verbose to see the step that fails.";
  }
}

ErrorId id_for(int error_number) {
  switch (error_number) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return ErrorId::kNoSpace;
    case EACCES:
    case EPERM:
      return ErrorId::kNoPrivileges;
    case ENOENT:
    case ENOTDIR:
    case EISDIR:
    case EROFS:
    case ELOOP:
      return ErrorId::kBadPath;
    case EIO:
      return ErrorId::kIoError;
    case ENOMEM:
      return ErrorId::kNoMemory;
    case ESRCH:
      return ErrorId::kNoProcess;
    default:
      return ErrorId::kSystemError;
  }
}

ErrorId id_for(Outcome outcome) {
  return outcome == Outcome::kUsage     ? ErrorId::kUsage
         : outcome == Outcome::kDamaged ? ErrorId::kDamaged
                                        : ErrorId::kOther;
}

}  // namespace

Error::Error(Outcome outcome, const std::string& message, std::string remedy,
             std::optional<ErrorId> id)
    : std::runtime_error(message),
      outcome_(outcome),
      remedy_(std::move(remedy)),
      id_(id.value_or(id_for(outcome))) {}

Error::Error(std::vector<Blocker> blockers)
    : Error(Outcome::kRefused, blockers.at(0).message, blockers.at(0).remedy, blockers.at(0).id) {
  blockers_ = std::move(blockers);
}

Error Error::as(Outcome outcome) const {
  Error copy = *this;
  copy.outcome_ = outcome;
  return copy;
}

Error os_error(const std::string& action, int error_number) {
  return {Outcome::kUndone,
          fmt::format("cannot {}: {}", action, std::generic_category().message(error_number)),
          remedy_for(error_number), id_for(error_number)};
}

Error damage(const std::string& file, const std::string& problem) {
  return {Outcome::kDamaged, fmt::format("{} is damaged: {}", file, problem),
          "Use another copy of the snapshot; `ckpt verify` checks one."};
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return os_error("allocate memory", ENOMEM);
  } catch (const std::system_error& error) {
    return {Outcome::kUndone, error.what(), remedy_for(error.code().value()),
            id_for(error.code().value())};
  } catch (const std::exception& error) {
    return {Outcome::kUndone, fmt::format("internal error: {}", error.what()),
            "Report this as a bug, with the output of --verbose.", ErrorId::kInternal};
  }
}

}  // namespace ckpt
