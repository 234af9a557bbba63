#include "core/engine/device/side/filled_block.h"

#include "core/base/error.h"
#include "core/base/ranges.h"
#include "core/os/unix_socket.h"
#include "core/tracker/message.h"

namespace ckpt {
namespace {

constexpr int kBlockQueueBytes = 64 << 20;

struct BlockMessage {
  std::uint32_t stream = 0;
  std::uint32_t count = 0;
  std::array<char, 64> gpu{};
  std::array<Hash, tracker::kBlockChunksMax> contents{};
};

}  // namespace

std::vector<GpuUse> room_of(const FilledBlocks& blocks) {
  return transformed(blocks, [](const FilledBlock& one) { return GpuUse{one.gpu, one.bytes()}; });
}

BlockQueue::BlockQueue() {
  std::tie(outlet, inlet) = make_socket_pair(SOCK_SEQPACKET);
  ::setsockopt(inlet.get(), SOL_SOCKET, SO_SNDBUFFORCE, &kBlockQueueBytes, sizeof kBlockQueueBytes);
}

void BlockQueue::send(int inlet, const FilledBlocks& blocks) {
  for (const FilledBlock& block : blocks) {
    BlockMessage message{block.stream, static_cast<std::uint32_t>(block.contents.size())};
    block.gpu.copy(message.gpu.data(), message.gpu.size() - 1);
    std::ranges::copy(block.contents, message.contents.begin());
    const int fd = block.memory.get();
    if (!tracker::send_message(inlet, message, {&fd, 1}))
      throw os_error("pass on GPU memory", errno);
  }
}

FilledBlocks BlockQueue::receive(int outlet) {
  FilledBlocks blocks;
  for (;;) {
    BlockMessage message;
    std::vector<UniqueFd> memory;
    if (!tracker::receive_message(outlet, message, memory, MSG_DONTWAIT)) return blocks;
    if (memory.size() != 1 || message.count > message.contents.size()) continue;
    message.gpu.back() = '\0';
    blocks.push_back({message.stream,
                      message.gpu.data(),
                      {message.contents.begin(), message.contents.begin() + message.count},
                      std::move(memory[0])});
  }
}

}  // namespace ckpt
