#include "core/criu/late_memory.h"

#include <fmt/core.h>

#include "core/criu/address_space.h"

namespace ckpt {
namespace {

Error unexpected_pagemap(pid_t inner) {
  return {
      Outcome::kUndone,
      fmt::format("CRIU listed the pages of process {} in a way that ckpt does not expect", inner),
      "Use CRIU 4.1 or 4.2, or save with --host-mem 0.", ErrorId::kCriuFailed};
}

std::vector<std::byte> pagemap_with(Bytes pagemap, const ForkedMemory& fork) {
  const criu_image::Pagemap map(pagemap);
  std::vector<PageRun> runs;
  for (const criu_image::Pages& pages : map.entries) {
    if (!criu_image::overlapping(fork.ranges(), pages).empty()) throw criu_image::NotUnderstood();
    runs.push_back({.bytes = pages.bytes(), .address = pages.begin});
  }
  for (const AddressRange& pages : fork.pages())
    runs.push_back({.bytes = pages.bytes(), .address = pages.begin});
  std::ranges::sort(runs, {}, &PageRun::address);
  return map.image_with(runs);
}

// Addresses cost nothing, unless the host or our limits count them.
Mapping reserve_up_to(std::uint64_t bytes) {
  for (;; bytes /= 2) {
    try {
      return Mapping::anonymous(round_up(bytes, kPageBytes));
    } catch (const Error&) {
      if (bytes <= kPageBytes) throw;
    }
  }
}

}  // namespace

LateMemory::LateMemory(Pipeline& pipeline, pid_t root, bool is_outside, const LatePlan& plan,
                       std::uint64_t left_bytes_max)
    : pipeline_(pipeline),
      plan_(plan),
      workers_(pipeline.monitor(), pipeline.threads(), pipeline.cancellation()),
      room_(reserve_up_to(std::max(plan.copied_bytes, plan.room_for_copies(0, 0)))),
      touched_(std::min(plan.copied_bytes, room_.bytes().size())),
      forks_(workers_, root, is_outside, plan, left_bytes_max) {
  // The first touch of a page takes longer than a copy into it.
  constexpr std::uint64_t kStep = 16 * kMiB;
  for (std::uint64_t begin = 0; begin < touched_; begin += kStep) {
    workers_.run(touching_, [this, begin] {
      if (pipeline_.cancellation().is_requested()) return;
      const std::uint64_t end = std::min(begin + kStep, touched_);
      for (std::uint64_t at = begin; at < end; at += kPageBytes) room_.bytes()[at] = std::byte{1};
    });
  }
}

MutableBytes LateMemory::room_for_copies() const {
  const std::uint64_t spare = plan_.room_for_copies(forks_.room(), touched_);
  return room_.bytes().first(std::clamp(spare, touched_, room_.bytes().size()));
}

std::uint64_t LateMemory::add_forked_pages(pid_t inner, std::vector<std::byte>& pagemap,
                                           std::vector<std::uint64_t>& offsets) {
  const ForkedMemory& fork = *forks_.of(inner);
  try {
    pagemap = pagemap_with(pagemap, fork);
  } catch (const protozero::exception&) {
    throw unexpected_pagemap(inner);
  }
  const std::optional<PageCuts> cuts = cuts_by_address(pagemap);
  if (!cuts) throw unexpected_pagemap(inner);
  std::uint64_t added = 0;
  offsets.clear();
  const std::lock_guard lock(mutex_);
  for (const PageWindow& window : cuts->windows) {
    if (criu_image::range_at(fork.ranges(), window.address) == nullptr) {
      offsets.push_back(window.offset);
      continue;
    }
    windows_[window.address].push_back({window, inner});
    added += window.pages.count() * kPageBytes;
  }
  return added;
}

// Each fork shares its pages with the job, so only comparing forks tells what processes share.
std::map<pid_t, page_frames::Entries> LateMemory::shared_frames_of(
    std::span<const Window> windows) const {
  std::map<pid_t, page_frames::Entries> frames;
  if (windows.size() < 2) return frames;
  for (const Window& one : windows)
    frames[one.process] = forks_.of(one.process)->frames(one.address);
  std::map<pid_t, page_frames::Entries> shared;
  for (const auto& [pid, own] : frames) {
    // A page that has moved meanwhile may have left its place to another.
    page_frames::Entries& kept = shared[pid] = forks_.of(pid)->frames(windows[0].address);
    for (std::size_t i = 0; i < kept.size(); ++i) {
      const auto has_it = [&](const auto& other) {
        return &other.second != &own && other.second[i] == own[i];
      };
      if (kept[i] != own[i] || std::ranges::none_of(frames, has_it)) kept[i] = 0;
    }
  }
  return shared;
}

void LateMemory::store_forked_pages(ChunkStore& store, const std::map<pid_t, File>& files) {
  std::vector<std::span<const Window>> by_address;
  for (auto& [address, windows] : windows_) {
    // In the same order at each save, which then has the same originals.
    std::ranges::sort(windows, {}, [&](const Window& one) { return files.at(one.process).stream; });
    by_address.emplace_back(windows);
  }
  WaitingChunks waiting(store);
  CommonPages common;
  pipeline_.for_each(by_address.size(), [&](std::size_t i) {
    const auto frames = shared_frames_of(by_address[i]);
    const auto frames_of = [&](pid_t pid, std::uint64_t /*address*/) { return frames.at(pid); };
    for (const Window& window : by_address[i]) {
      const CommonPages::Match match =
          frames.empty() ? CommonPages::Match() : common.find(window.process, window, frames_of);
      const File& file = files.at(window.process);
      const auto read = [&](MutableBytes into) {
        if (!forks_.of(window.process)->read(window, into)) throw forks_.loss();
      };
      waiting.put({file.stream, window.offset, file.chunks->fetch_add(match.writes())},
                  window.pages.count() * kPageBytes, read, match);
    }
    store.throw_if_failed();
  });
  forks_.let_go();
  waiting.flush(pipeline_);
}

}  // namespace ckpt
