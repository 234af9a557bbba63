#pragma once

#include "core/job/group/memo.h"
#include "core/policy/supervisor/supervisor.h"

namespace ckpt::group {

/// A node's wish to join.
struct Application {
  std::string version = CKPT_VERSION;
  unsigned nodes = 1;
  unsigned rank = 0;
  std::string address;
  std::string start;  ///< What the scheduler calls this start of the job, if anything.
};

struct Order {
  enum class Kind { kStart, kRestore, kCheckParent, kSave, kSaveLast, kPassNotice, kStop };

  Kind kind = Kind::kStop;
  std::vector<std::string> addresses;  ///< With the first two.
  std::uint64_t snapshot = 0;          ///< To restore.
  bool is_frugal = false;              ///< See Seat.
};

/// A node's part of the job has ended.
struct PartEnd {
  int status = 0;
  bool was_told = false;  ///< See Ward::was_told_to_end.
};

/// The leader's last message.
struct Farewell {
  supervisor::Ending::Kind kind = supervisor::Ending::Kind::kFailed;
  int status = 0;
  std::optional<Blocker> error;
};

/// Between the leader and one other node. With nothing in it, it only shows that its sender lives.
struct Message {
  /// Nothing if `text` is malformed.
  static std::optional<Message> parse(std::string_view text);
  std::string text() const;

  std::uint64_t operation = 0;  ///< The save or restore that an order or a memo is of.
  std::optional<Memo> memo;
  // From the leader:
  std::optional<Order> order;
  std::optional<Blocker> refusal;  ///< Of an application.
  std::optional<Farewell> farewell;
  // To the leader:
  std::optional<Application> application;
  std::optional<PartEnd> end;
  std::optional<std::string> death;  ///< Of one of its processes.
  bool has_notice = false;
};

}  // namespace ckpt::group
