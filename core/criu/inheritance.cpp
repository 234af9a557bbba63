#include "core/criu/inheritance.h"

namespace ckpt::criu_image {
namespace {

// Pages with equal names are equal.
struct ContentName {
  Hash chunk;
  std::uint64_t unknown_in =
      0;  // the position of the process, from 1, if there is no chunk to go by
  std::uint64_t offset = 0;

  auto operator<=>(const ContentName&) const = default;
};

struct Content {
  ContentName name;
  std::uint64_t file = 0;
  std::uint64_t offset = 0;
};

// What a process has within one stretch of addresses, in which nothing changes for any member.
struct Stretch {
  const Area* area = nullptr;
  std::optional<Content> own;
  bool can_fill = false;
  std::vector<Content> best;  // those that most of it and its children want, each once
  bool is_wanted_twice = false;
  std::optional<Content> held;  // when it forks
  bool is_guess = false;  // that is one child's page, in case the others' turn out to be equal
  bool inherits = false;
  bool bequeaths = false;

  // Where it has no area, it can be lent one.
  bool is_flexible() const { return area == nullptr || area->is_plain_anonymous(); }
  bool can_hold_any() const { return is_flexible() && (!own || can_fill); }
  bool can_inherit(const Stretch& parent) const {
    if (is_flexible() && parent.is_flexible()) return true;
    return area != nullptr && parent.area != nullptr && area->begin == parent.area->begin &&
           area->end == parent.area->end && area->can_inherit(*parent.area);
  }
};

struct Member {
  const AddressSpace* space = nullptr;
  PageSupply* supply = nullptr;
  std::size_t parent = 0;  // its position in the family, which starts with its founder
  std::vector<Piece> pieces;
  Stretch now;
};

using Relatives = std::vector<Member>;

std::vector<std::uint64_t> bounds_in(const Relatives& family) {
  std::vector<std::uint64_t> bounds;
  for (const Member& member : family) {
    const auto earlier = std::ssize(bounds);
    const std::vector<Pages>& entries = member.space->pagemap.entries;
    for (const Area& area : member.space->areas)
      bounds.insert(bounds.end(), {area.begin, area.end});
    auto piece = member.pieces.begin();
    for (const Pages& pages : entries) {
      bounds.insert(bounds.end(), {pages.begin, pages.end});
      for (; piece != member.pieces.end() && piece->offset < pages.offset + pages.bytes();
           ++piece) {
        if (piece->offset % kPageBytes == 0)
          bounds.push_back(pages.begin + (piece->offset - pages.offset));
      }
    }
    std::sort(bounds.begin() + earlier, bounds.end());
    std::inplace_merge(bounds.begin(), bounds.begin() + earlier, bounds.end());
    bounds.erase(std::unique(bounds.begin(), bounds.end()), bounds.end());
  }
  return bounds;
}

ContentName name_of(const Relatives& family, std::size_t position, std::uint64_t offset,
                    std::uint64_t bytes) {
  const std::vector<Piece>& pieces = family[position].pieces;
  const auto piece = std::ranges::partition_point(
      pieces, [&](const Piece& one) { return one.offset + one.length <= offset; });
  if (piece == pieces.end() || piece->offset + piece->length < offset + bytes)
    return {.unknown_in = position + 1};
  if (piece->extent == nullptr) return {};
  return {.chunk = piece->extent->hash, .offset = offset - piece->extent->offset};
}

void look_at(Relatives& family, std::size_t position, AddressRange range) {
  const AddressSpace& space = *family[position].space;
  Stretch& now = family[position].now = {.area = range_at(space.areas, range.begin)};
  const Pages* pages = range_at(space.pagemap.entries, range.begin);
  if (pages == nullptr) return;
  if (now.area == nullptr) throw NotUnderstood();
  const std::uint64_t offset = pages->offset + (range.begin - pages->begin);
  now.own = {name_of(family, position, offset, range.bytes()), space.pagemap.file, offset};
  // The kernel writes to a thread's rseq area once CRIU has registered it. We must not undo that.
  const auto rseq = std::ranges::lower_bound(space.rseq_areas, pages->begin);
  now.can_fill = now.area->can_be_filled() &&
                 (now.area->status & ~(kHeap | kFilePrivate | kAnonymousPrivate)) == kRegular &&
                 (rseq == space.rseq_areas.end() || *rseq >= pages->end);
}

// `best` has the children's wishes so far.
void count_wishes(Stretch& now) {
  std::vector<Content> wishes = std::exchange(now.best, {});
  if (!now.can_hold_any()) wishes.clear();
  if (now.own) wishes.push_back(*now.own);
  std::ranges::sort(wishes, {}, &Content::name);
  std::ptrdiff_t most = 0;
  for (auto wish = wishes.begin(); wish != wishes.end();) {
    const auto next = std::ranges::upper_bound(wish, wishes.end(), wish->name, {}, &Content::name);
    if (next - wish > most) now.best.clear();
    most = std::max(most, next - wish);
    if (next - wish == most) now.best.push_back(*wish);
    wish = next;
  }
  now.is_wanted_twice = most > 1;
}

// `parent` is null if it can inherit nothing.
void choose_what_to_hold(Stretch& now, const Stretch* parent) {
  const auto among_best = [&](const std::optional<Content>& content) {
    return content && std::ranges::binary_search(now.best, content->name, {}, &Content::name);
  };
  const bool takes_offer = parent != nullptr && among_best(parent->held);
  if (among_best(now.own) &&
      (!takes_offer || parent->is_guess || parent->held->name == now.own->name)) {
    now.held = now.own;
  } else if (takes_offer) {
    now.held = parent->held;
    now.is_guess = parent->is_guess && !now.is_wanted_twice;
  } else if (now.is_wanted_twice || now.best.size() > 1) {
    now.held = now.best[0];
    now.is_guess = !now.is_wanted_twice;
  }
}

void note_supply(const Member& member, const Stretch& parent, AddressRange range) {
  const Stretch& now = member.now;
  if (!now.held) return;
  PageSupply& supply = *member.supply;
  const auto run_of = [&](const Content& content, bool replaces) {
    return PageRun{content.offset, range.bytes(), member.space->pid,
                   range.begin,    content.file,  replaces};
  };
  const bool is_own = now.own && now.own->name == now.held->name;
  // Pages whose names differ may still be equal, which CRIU finds out.
  const bool is_for_criu = !is_own || !now.can_fill || now.inherits || now.bequeaths;
  extend(is_for_criu ? supply.pages.by_criu : supply.pages.by_ckpt, run_of(*now.held, false));
  if (now.inherits) extend(supply.inherited, range);
  if (!now.inherits || parent.held->name != now.held->name) supply.new_bytes += range.bytes();
  if (now.own && !is_own) {
    extend(supply.pages.by_ckpt, run_of(*now.own, true));
    supply.new_bytes += range.bytes();
  }
  if (!now.own && now.area != nullptr) extend(supply.unwanted, range);
}

// The fewest changes down a tree, as Fitch and Hartigan find them: wishes go up, and choices down.
void supply_stretch(Relatives& family, AddressRange range) {
  for (std::size_t i = 0; i < family.size(); ++i) look_at(family, i, range);
  for (std::size_t i = family.size(); i-- > 0;) {
    Stretch& now = family[i].now;
    Stretch& parent = family[family[i].parent].now;
    count_wishes(now);
    if (i > 0 && now.can_inherit(parent))
      parent.best.insert(parent.best.end(), now.best.begin(), now.best.end());
  }
  for (std::size_t i = 0; i < family.size(); ++i) {
    Stretch& now = family[i].now;
    Stretch& parent = family[family[i].parent].now;
    const bool is_offered = i > 0 && now.can_inherit(parent) && parent.held;
    choose_what_to_hold(now, is_offered ? &parent : nullptr);
    now.inherits = is_offered && now.held;
    parent.bequeaths = parent.bequeaths || now.inherits;
  }
  for (const Member& member : family) note_supply(member, family[member.parent].now, range);
}

}  // namespace

std::vector<PageSupply> supply_pages(const std::vector<AddressSpace>& spaces,
                                     const PiecesOfFile& pieces_of) {
  std::vector<PageSupply> supplies(spaces.size());
  std::vector<Relatives> families;
  std::map<const AddressSpace*, std::pair<std::size_t, std::size_t>> places;
  for (std::size_t i = 0; i < spaces.size(); ++i) {
    if (!spaces[i].is_forked) families.emplace_back();
    const auto [family, parent] = spaces[i].is_forked
                                      ? places.at(spaces[i].parent)
                                      : std::pair(families.size() - 1, std::size_t{0});
    places[&spaces[i]] = {family, families[family].size()};
    families[family].push_back({&spaces[i], &supplies[i], parent});
  }
  for (Relatives& family : families) {
    for (Member& member : family) {
      if (pieces_of && family.size() > 1)
        member.pieces = pieces_of(pages_file(member.space->pagemap.file));
    }
    const std::vector<std::uint64_t> bounds = bounds_in(family);
    for (std::size_t i = 1; i < bounds.size(); ++i)
      supply_stretch(family, {bounds[i - 1], bounds[i]});
  }
  return supplies;
}

void extend(std::vector<PageRun>& runs, const PageRun& run) {
  PageRun* last = runs.empty() ? nullptr : &runs.back();
  if (last == nullptr || last->file != run.file || last->pid != run.pid ||
      last->replaces != run.replaces || last->offset + last->bytes != run.offset ||
      last->address + last->bytes != run.address)
    return runs.push_back(run);
  last->bytes += run.bytes;
}

}  // namespace ckpt::criu_image
