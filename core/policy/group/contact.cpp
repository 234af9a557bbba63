#include "core/policy/group/contact.h"

#include <fmt/core.h>

#include "core/os/unix_socket.h"

namespace ckpt::group {

void Contact::send(const Message& message) {
  if (loss_ || send_failure_) return;
  try {
    line_->send(message.text());
    sent_at_ = Clock::now();
  } catch (const std::runtime_error& error) {
    send_failure_ = error.what();
  }
}

std::vector<Message> Contact::take() {
  std::vector<Message> messages;
  if (loss_) return messages;
  try {
    while (const std::optional<std::string> text = line_->receive()) {
      std::optional<Message> message = Message::parse(*text);
      if (!message) throw std::runtime_error("it speaks another release's protocol");
      messages.push_back(std::move(*message));
      heard_at_ = Clock::now();
    }
    loss_ = send_failure_;
  } catch (const std::runtime_error& error) {
    loss_ = error.what();
  }
  if (!loss_ && Clock::now() - heard_at_ > silence_max_) {
    loss_ = fmt::format("it has been silent for {:g} s",
                        std::chrono::duration<double>(silence_max_).count());
  }
  if (Clock::now() - sent_at_ > std::min<Duration>(silence_max_ / 8, std::chrono::seconds(1)))
    send({});
  // So that the other end need not wait for our silence.
  if (loss_) line_.reset();
  return messages;
}

Error node_lost(const std::string& node, const std::string& cause) {
  return {Outcome::kDied, fmt::format("{} is lost: {}", node, cause),
          "Start the job again on all its nodes, and it goes on from its newest snapshot. Raise "
          "--lease if the network is often silent for that long.",
          ErrorId::kNodeLost};
}

Relay::Relay(std::uint64_t operation)
    : operation_(operation), ends_(make_socket_pair()), pipe_(ends_.first.get()) {}

}  // namespace ckpt::group
