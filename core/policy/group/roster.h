#pragma once

#include "core/policy/group/group.h"

namespace ckpt::group {

/// The leader's view of the other nodes. Until it is closed, nodes may come and go.
class Roster {
 public:
  struct Heard {
    unsigned rank = 0;
    Message message;
  };

  /// Starts to listen. Keeps the references in `node`.
  explicit Roster(const Node& node);

  /// Before close().
  Invitation invitation() const { return door_->invitation(); }
  /// The ranks that have not come.
  std::vector<unsigned> missing() const;
  /// From now on nobody can join, and a node that goes is lost.
  void close();
  const std::vector<std::string>& addresses() const { return addresses_; }

  std::vector<int> descriptors() const;
  /// Lets nodes in, and returns what they have said. Call it at least every kLookInterval.
  std::vector<Heard> listen();
  void send(unsigned rank, const Message& message);
  void send_to_all(const Message& message);
  /// Whether each has said that its part has ended, or has gone.
  bool have_all_ended() const;
  /// For one that is still there, but of no more use.
  void note_loss(unsigned rank, const std::string& cause);
  /// The first. A node whose part had ended is no loss.
  const std::optional<Error>& loss() const { return loss_; }
  /// The last call. It waits a little for all to go.
  void say_farewell(const Farewell& farewell);

 private:
  void hear_applicants();
  std::optional<Blocker> objection_to(const Application& application) const;

  const Node node_;
  std::unique_ptr<Door> door_;
  std::vector<Contact> applicants_;
  std::map<unsigned, Contact> members_;
  std::vector<std::string> addresses_;
  std::set<unsigned> ended_;
  std::optional<Error> loss_;
};

}  // namespace ckpt::group
