#include "core/gpu/gpu_map.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/base/file.h"
#include "core/base/ranges.h"

namespace ckpt {

namespace {

constexpr std::uint64_t kFirstDriverThatMoves = 580;

std::string list_of(const Inventory& here) {
  std::string list;
  for (const Gpu& gpu : here.gpus) {
    list += fmt::format("{}{} ({})", list.empty() ? "" : ", ", gpu.info.name, gpu.info.uuid);
  }
  for (const UnusableGpu& gpu : here.unusable)
    list += (list.empty() ? "no usable GPU; " : "; ") + gpu.blocker.message;
  return list.empty() ? "no GPU" : list;
}

const Gpu* named(const std::string& name, const Inventory& here) {
  if (name.find_first_not_of("0123456789") == std::string::npos) {
    const auto gpu = std::ranges::find_if(
        here.gpus, [&](const Gpu& one) { return leading_number(name) == one.number; });
    return gpu != here.gpus.end() ? &*gpu : nullptr;
  }
  const auto matches = [&](const Gpu& gpu) { return gpu.info.uuid.starts_with(name); };
  if (std::ranges::count_if(here.gpus, matches) != 1) return nullptr;
  return &*std::ranges::find_if(here.gpus, matches);
}

class Planner {
 public:
  Planner(const std::vector<GpuInfo>& saved, const std::vector<GpuUse>& needs,
          const Inventory& here)
      : saved_(saved), here_(here), needed_(totals_of(needs)) {
    for (const GpuInfo& gpu : saved) {
      (needed_.contains(gpu.uuid) ? used_ : unused_).push_back(&gpu);
    }
  }

  void place_as_chosen(const std::vector<std::string>& chosen) {
    if (chosen.size() != used_.size()) {
      throw Error(
          Outcome::kRefused,
          fmt::format("--gpu names {} GPUs, and the job uses {}", chosen.size(), used_.size()),
          "Name one for each.", ErrorId::kGpuMismatch);
    }
    for (std::size_t i = 0; i < used_.size(); ++i) {
      const Gpu* gpu = named(chosen[i], here_);
      if (gpu == nullptr || taken_.contains(gpu)) {
        throw Error(Outcome::kRefused,
                    gpu != nullptr
                        ? fmt::format("--gpu {} is named twice", chosen[i])
                        : fmt::format("--gpu {} is not one of {}", chosen[i], list_of(here_)),
                    "Give numbers or UUIDs as `nvidia-smi -L` lists them.", ErrorId::kGpuMismatch);
      }
      if (gpu->info.name != used_[i]->name)
        throw none_like(*used_[i], "--gpu names " + gpu->info.name);
      assign(*used_[i], *gpu);
    }
  }

  void place_among(const VisibleGpus& allowed) {
    const std::vector<const Gpu*> candidates = visible_among(here_, allowed);
    // The neediest choose first.
    std::ranges::stable_sort(used_, [&](const GpuInfo* a, const GpuInfo* b) {
      return needed_[a->uuid] > needed_[b->uuid];
    });
    place(used_, candidates);
    for (const GpuInfo* gpu : used_) {
      if (places_.contains(gpu->uuid)) continue;
      throw none_like(*gpu, fmt::format("this host has {}{}", list_of(here_),
                                        !allowed ? "" : ", less what CUDA_VISIBLE_DEVICES hides"));
    }
    keep_order();
  }

  GpuMap finish() {
    const auto stays = [](const auto& place) { return place.first == place.second; };
    const bool all_here = std::ranges::all_of(
        saved_, [&](const GpuInfo& gpu) { return here_.find(gpu.uuid) != nullptr; });
    if (all_here && std::ranges::all_of(places_, stays)) return {};
    if (leading_number(here_.driver_version).value_or(0) < kFirstDriverThatMoves) {
      throw Error(Outcome::kRefused,
                  fmt::format("driver {} cannot move a job to other GPUs", here_.driver_version),
                  "Bring the job back on the GPUs that it had; moving needs driver 580.",
                  ErrorId::kGpuMismatch);
    }
    place(unused_, visible_among(here_, {}));
    GpuMap map;
    for (const GpuInfo& gpu : saved_) {
      if (!places_.contains(gpu.uuid)) {
        throw Error(
            Outcome::kRefused,
            fmt::format("the driver needs a place for each of the {} GPUs that the job "
                        "could see, and this host has {}",
                        saved_.size(), list_of(here_)),
            "Restore where as many are visible, or run jobs in a container that sees only theirs.",
            ErrorId::kGpuMismatch);
      }
      map.push_back({gpu.uuid, places_[gpu.uuid]});
    }
    return map;
  }

 private:
  static Error none_like(const GpuInfo& gpu, const std::string& instead) {
    return {Outcome::kRefused,
            fmt::format("the job was saved on {} ({}), and {}", gpu.name, gpu.uuid, instead),
            "Restore on as many GPUs of the same model.", ErrorId::kGpuMismatch};
  }

  void assign(const GpuInfo& from, const Gpu& to) {
    places_[from.uuid] = to.info.uuid;
    taken_.insert(&to);
  }

  // Neighbours share sockets and NVLinks, so those that move keep their order if they fit that way.
  void keep_order() {
    std::vector<const GpuInfo*> movers;
    std::vector<const Gpu*> targets;
    for (const GpuInfo& gpu : saved_) {
      const auto place = places_.find(gpu.uuid);
      if (place == places_.end() || place->second == gpu.uuid) continue;
      movers.push_back(&gpu);
      targets.push_back(here_.find(place->second));
    }
    std::ranges::sort(targets, {}, &Gpu::number);
    const auto fits = [this](const GpuInfo* gpu, const Gpu* target) {
      return target->info.name == gpu->name && target->free_bytes >= needed_[gpu->uuid];
    };
    if (!std::ranges::equal(movers, targets, fits)) return;
    for (std::size_t i = 0; i < movers.size(); ++i) assign(*movers[i], *targets[i]);
  }

  // In order of preference: the same GPU with room, another with room, the same, any.
  void place(const std::vector<const GpuInfo*>& gpus, const std::vector<const Gpu*>& candidates) {
    for (const bool with_room : {true, false}) {
      for (const bool same : {true, false}) {
        for (const GpuInfo* gpu : gpus) {
          const auto fits = [&](const Gpu* other) {
            return !taken_.contains(other) && other->info.name == gpu->name &&
                   (!same || other->info.uuid == gpu->uuid) &&
                   (!with_room || other->free_bytes >= needed_[gpu->uuid]);
          };
          const auto found = std::ranges::find_if(candidates, fits);
          if (!places_.contains(gpu->uuid) && found != candidates.end()) assign(*gpu, **found);
        }
      }
    }
  }

  const std::vector<GpuInfo>& saved_;
  const Inventory& here_;
  std::map<std::string, std::uint64_t> needed_;
  std::vector<const GpuInfo*> used_;
  std::vector<const GpuInfo*> unused_;
  std::map<std::string, std::string> places_;
  std::set<const Gpu*> taken_;
};

}  // namespace

VisibleGpus parse_visible_gpus(const char* variable) {
  if (variable == nullptr) return std::nullopt;
  std::vector<std::string> names;
  // CUDA stops at the first entry that is no GPU, which is how -1 hides them all.
  for (const std::string_view name : split(variable, ", ")) {
    if (name.starts_with('-')) break;
    names.emplace_back(name);
  }
  return names;
}

std::vector<const Gpu*> visible_among(const Inventory& here, const VisibleGpus& visible) {
  if (!visible) return transformed(here.gpus, [](const Gpu& gpu) { return &gpu; });
  std::vector<const Gpu*> gpus;
  for (const std::string& name : *visible) {
    if (const Gpu* gpu = named(name, here)) gpus.push_back(gpu);
  }
  return gpus;
}

GpuMap plan_gpu_map(const std::vector<GpuInfo>& saved, const std::vector<GpuUse>& needs,
                    const Inventory& here, const GpuChoice& choice) {
  Planner planner(saved, needs, here);
  if (choice.chosen.empty()) {
    planner.place_among(choice.allowed);
  } else {
    planner.place_as_chosen(choice.chosen);
  }
  return planner.finish();
}

std::vector<Blocker> lost_peer_access(const std::vector<GpuInfo>& saved,
                                      const std::vector<GpuUse>& needs, const Inventory& here,
                                      const GpuMap& map) {
  const std::map<std::string, std::uint64_t> used = totals_of(needs);
  const auto place_of = [&](const std::string& uuid) {
    return used.contains(uuid) ? here.find(moved({{uuid}}, map)[0].uuid) : nullptr;
  };
  for (const GpuInfo& gpu : saved) {
    const Gpu* one = place_of(gpu.uuid);
    for (const Gpu* other : transformed(gpu.peers, place_of)) {
      if (one == nullptr || other == nullptr ||
          std::ranges::count(one->info.peers, other->info.uuid) > 0)
        continue;
      return {{0,
               fmt::format("GPU {} cannot reach the memory of GPU {}, and the job's own two could",
                           one->number, other->number),
               "Choose others with --gpu, by `nvidia-smi topo -p2p r`. A job that has used peer "
               "access would fail without it.",
               ErrorId::kNoPeerAccess, Blocker::Weight::kDiffers}};
    }
  }
  return {};
}

std::vector<GpuUse> moved(std::vector<GpuUse> needs, const GpuMap& map) {
  for (GpuUse& need : needs) {
    const auto move = std::ranges::find(map, need.uuid, &GpuMove::from);
    if (move != map.end()) need.uuid = move->to;
  }
  return needs;
}

Uuid parse_uuid(const std::string& text) {
  std::string digits = text.substr(text.starts_with("GPU-") ? 4 : 0);
  std::erase(digits, '-');
  Uuid uuid{};
  if (digits.size() != 2 * uuid.size() ||
      digits.find_first_not_of("0123456789abcdefABCDEF") != std::string::npos) {
    throw Error(Outcome::kUsage, text + " is not a GPU's UUID", "See `nvidia-smi -L`.");
  }
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    uuid[i] = static_cast<std::uint8_t>(leading_number(digits.substr(2 * i, 2), 16).value_or(0));
  }
  return uuid;
}

}  // namespace ckpt
