#include "tools/ckpt/launch.h"

#include <algorithm>

#include "core/base/file.h"

namespace ckpt {
namespace {

bool is_among(std::string_view word, std::string_view list) {
  return std::ranges::count(split(list, " "), word) > 0;
}

bool is_launcher(const std::string& word) {
  return is_among(Path(word).filename().string(),
                  "torchrun torch.distributed.run torch.distributed.launch vllm sglang "
                  "sglang.launch-server") ||
         word.starts_with("vllm.entrypoints.");
}

// Also those of a script that is given to a shell, and with one spelling of each option.
std::vector<std::string> words_of(const std::vector<std::string>& command) {
  std::vector<std::string> words;
  for (const std::string& argument : command) {
    for (const std::string_view word : split(argument, " \t\n=\"'"))
      std::ranges::replace(words.emplace_back(word), '_', '-');
  }
  return words;
}

}  // namespace

Launch::Nodes Launch::nodes() const {
  if (is_part_of_group) return Nodes::kSeveral;
  const auto is_one = [](std::string_view count) { return count == "1" || count == "1:1"; };
  for (const auto& [name, value] : variables) {
    if (is_among(name, "PET_NNODES SLURM_NNODES LWS_GROUP_SIZE") && !is_one(value))
      return Nodes::kSeveral;
    if (name == "RAY_ADDRESS") return Nodes::kSeveral;
  }
  const std::vector<std::string> words = words_of(command);
  bool may_reach_out = false;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const bool is_count = is_among(words[i], "--nnodes -n") && i + 1 < words.size();
    if (is_count && words[i] != "-n" && !is_one(words[i + 1])) return Nodes::kSeveral;
    if (is_among(words[i], "ray --headless --data-parallel-address")) return Nodes::kSeveral;
    may_reach_out |= (is_count && !is_one(words[i + 1])) ||
                     is_among(words[i], "--config --kv-transfer-config --weight-transfer-config");
  }
  return !may_reach_out && std::ranges::any_of(words, is_launcher) ? Nodes::kOne : Nodes::kUnknown;
}

}  // namespace ckpt
