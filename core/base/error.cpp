#include "core/base/error.h"

#include <fmt/core.h>

#include <cerrno>
#include <system_error>
#include <utility>

namespace ckpt {
namespace {

// With the remedy and the id that go with `error_number`.
Error system_failure(const std::string& message, int error_number) {
  using enum ErrorId;
  constexpr const char* kLookCloser = "Try again with --verbose to see the step that fails.";
  const auto with = [&](const char* remedy, ErrorId id) {
    return Error(Outcome::kUndone, message, remedy, id);
  };
  switch (error_number) {
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
      return with("Free some space there, or choose another place.", kNoSpace);
    case EACCES:
    case EPERM:
      return with("Run ckpt as root, or as a user with access to it.", kNoPrivileges);
    case ENOENT:
    case ENOTDIR:
      return with("Check the path.", kBadPath);
    case EISDIR:
    case ELOOP:
      return with(kLookCloser, kBadPath);
    case EROFS:
      return with("Choose a writable file system.", kBadPath);
    case EIO:
      return with("Check the device (see dmesg), or choose another one.", kIoError);
    case ENOMEM:
      return with("Free some memory, or raise the cgroup's memory limit.", kNoMemory);
    case EMFILE:
    case ENFILE:
      return with("Raise the limit on open files (ulimit -n).", kSystemError);
    case ESRCH:
      return with("Check that the job is still running.", kNoProcess);
    default:
      return with(kLookCloser, kSystemError);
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
  return system_failure(
      fmt::format("cannot {}: {}", action, std::generic_category().message(error_number)),
      error_number);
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
    return system_failure(error.what(), error.code().value());
  } catch (const std::exception& error) {
    return {Outcome::kUndone, fmt::format("internal error: {}", error.what()),
            "Report this as a bug, with the output of --verbose.", ErrorId::kInternal};
  }
}

}  // namespace ckpt
