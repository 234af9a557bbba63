#pragma once

#include <cstdint>
#include <map>
#include <span>

namespace ckpt::tracker {

/// CUmemLocation.
struct Location {
  enum Type : int { kNowhere, kGpu, kHost, kHostNode, kThreadsNode };
  /// The numbers that the older calls have beside those of GPUs.
  static constexpr int kCpuNumber = -1;
  static constexpr int kNoNumber = -2;

  static Location of_number(int number) {
    return number == kCpuNumber ? Location{kHost, kCpuNumber} : Location{kGpu, number};
  }
  int number() const { return type == kGpu || type == kNowhere ? id : kCpuNumber; }
  bool operator==(const Location&) const = default;

  int type = kNowhere;
  int id = kNoNumber;
};

/// What a job has said about some pages of its managed memory.
struct Advice {
  /// Takes the number of the CPU, or of a GPU below kGpusMax.
  static std::uint64_t bit_of(int number) {
    return std::uint64_t{1} << static_cast<unsigned>(number + 1);
  }
  /// Answers for a CUmem_range_attribute. False if there is none such, or not of that size.
  bool report(int attribute, std::span<int> answer) const;

  bool is_read_mostly = false;
  Location preferred;
  Location prefetched;
  std::uint64_t accessed_by = 0;  ///< See bit_of().
};

/// The advice for each page of one allocation. Offsets count bytes, and a range stands for all the
/// pages that it touches, of which there must be one at least.
class AdviceMap {
 public:
  static constexpr std::uint64_t kPageBytes = 4096;

  /// Calls `edit` with the Advice of those pages, and of no others.
  template <typename Edit>
  void change(std::uint64_t begin, std::uint64_t end, Edit edit) {
    const auto last = start_run_at((end + kPageBytes - 1) / kPageBytes);
    for (auto run = start_run_at(begin / kPageBytes); run != last; ++run) edit(run->second);
  }
  /// What holds for all of those pages.
  Advice common_to(std::uint64_t begin, std::uint64_t end) const;

 private:
  using Runs = std::map<std::uint64_t, Advice>;  // by first page

  Runs::iterator start_run_at(std::uint64_t page);

  Runs runs_{{0, Advice()}};
};

}  // namespace ckpt::tracker
