#pragma once

#include "core/policy/group/message.h"

namespace ckpt::group {

/// A connection whose other end has proved that it knows the invitation's secret. Its calls wait
/// only for the rest of a text that is on its way, and throw a std::runtime_error once it is
/// broken.
class Line {
 public:
  virtual ~Line() = default;
  /// Readable when receive() has more to give.
  virtual int descriptor() const = 0;
  virtual void send(const std::string& text) = 0;
  virtual std::optional<std::string> receive() = 0;
};

/// Where the leader waits for the others.
class Door {
 public:
  virtual ~Door() = default;
  virtual Invitation invitation() const = 0;
  virtual int descriptor() const = 0;
  /// Null if nobody is there, or only a stranger.
  virtual std::unique_ptr<Line> admit() = 0;
};

class Network {
 public:
  virtual ~Network() = default;
  /// With a new secret.
  virtual std::unique_ptr<Door> open(const std::string& address, std::uint16_t port) = 0;
  /// Throws a std::runtime_error unless the leader who wrote `invitation` answers.
  virtual std::unique_ptr<Line> call(const Invitation& invitation) = 0;
};

/// Another node, for as long as it shows that it lives.
class Contact {
 public:
  Contact(std::unique_ptr<Line> line, Duration silence_max)
      : line_(std::move(line)), silence_max_(silence_max) {}

  /// Negative once it is lost.
  int descriptor() const { return loss_ ? -1 : line_->descriptor(); }
  /// A failure shows in a later take(), after all that had come before it.
  void send(const Message& message);
  /// What has come. Call it several times a second, since it also shows that this node lives.
  std::vector<Message> take();
  /// Why nothing more will come.
  const std::optional<std::string>& loss() const { return loss_; }

 private:
  std::unique_ptr<Line> line_;
  Duration silence_max_;
  Clock::time_point heard_at_ = Clock::now();
  Clock::time_point sent_at_ = Clock::now();
  std::optional<std::string> send_failure_;
  std::optional<std::string> loss_;
};

/// For when `node`, by its name, is lost for `cause`.
Error node_lost(const std::string& node, const std::string& cause);

/// The way from a supervisor to the worker of one save or restore.
class Relay {
 public:
  explicit Relay(std::uint64_t operation);

  std::uint64_t operation() const { return operation_; }
  int workers_socket() const { return ends_.second.get(); }
  int descriptor() const { return ends_.first.get(); }
  MemoPipe& pipe() { return pipe_; }

 private:
  std::uint64_t operation_;
  std::pair<UniqueFd, UniqueFd> ends_;
  MemoPipe pipe_;
};

/// Why a save cannot go on, once one node's part of the job has ended.
inline Error part_has_ended() {
  return {Outcome::kUndone, "a part of the job has ended",
          "Nothing is needed, if the others are about to end too.", ErrorId::kNoProcess};
}

/// Says that the node `rank` has failed, for `cause`.
inline Memo failure_memo(unsigned rank, const Error& cause) {
  return {Memo::Step::kFailed, rank, "", cause.as_blocker()};
}

/// How long a supervisor may sleep before it looks at its contacts again.
inline constexpr Duration kLookInterval(100);

}  // namespace ckpt::group
