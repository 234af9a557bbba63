#include "core/store/parts.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/base/ranges.h"

namespace ckpt {
namespace {

constexpr std::string_view kPartsPrefix = "ckpt-node-";

}  // namespace

Location place_of_parts(Location series, unsigned rank) {
  if (rank == 0) return series;
  const std::string name = fmt::format("{}{}", kPartsPrefix, rank);
  if (series.kind == Location::Kind::kDirectory) {
    series.directory /= name;
  } else {
    series.name += (series.kind == Location::Kind::kPeer ? "." : "/") + name;
  }
  return series;
}

bool is_place_of_parts(const std::string& address) {
  const std::string name = address.substr(address.find_last_of("./") + 1);
  return name.starts_with(kPartsPrefix) &&
         name.find_first_not_of("0123456789", kPartsPrefix.size()) == std::string::npos;
}

std::optional<Location> series_of(const std::string& address) {
  const std::size_t end = address.find_last_of("./");
  if (end == std::string::npos || !Collection(nullptr, "").number_of(address.substr(end + 1)))
    return std::nullopt;
  return parse_location(address.substr(0, end));
}

std::set<unsigned> ranks_with_parts(const Collection& series) {
  // A server has no folders, and its series have names.
  const bool is_named = !series.name().empty();
  const std::string prefix =
      fmt::format("{}{}{}", series.name(), is_named ? "." : "", kPartsPrefix);
  Repository& repository = *series.repository();
  std::set<unsigned> ranks;
  for (const std::string& name :
       is_named ? transformed(repository.list(prefix), &Listing::name) : repository.folders()) {
    if (!name.starts_with(prefix)) continue;
    const std::uint64_t rank = leading_number(name.substr(prefix.size())).value_or(0);
    if (rank > 0 && rank < kNodesMax) ranks.insert(static_cast<unsigned>(rank));
  }
  return ranks;
}

SnapshotRef part_of(Places& places, const SnapshotRef& whole, unsigned rank) {
  const std::optional<Location> series = series_of(whole.address());
  if (!series) {
    throw Error(Outcome::kRefused,
                "the snapshot is of a job on several nodes, whose other parts cannot lie beside " +
                    whole.address(),
                "Such a snapshot must be in a series, under a name like SERIES/snap-000001.",
                ErrorId::kSeveralNodes);
  }
  return places.collect(place_of_parts(*series, rank)).member(number_in_series(whole.name));
}

Snapshot open_part(Places& places, const SnapshotRef& whole, const Manifest& manifest,
                   unsigned rank, Trust trust) {
  const SnapshotRef part = part_of(places, whole, rank);
  try {
    Snapshot opened = part.open(trust);
    if (opened.manifest.id == manifest.group.parts.at(rank)) return opened;
  } catch (const Error& error) {
    if (error.id() != ErrorId::kNoSnapshot) throw;
  }
  throw damage(part.address(), "it is missing, or of another snapshot");
}

Pruned remove_unused_parts(Housekeeper& housekeeper, const std::vector<std::uint64_t>& used,
                           const Collection& parts, std::uint64_t end) {
  std::vector<Listing> unused = parts.series_in(parts.list());
  std::erase_if(unused, [&](const Listing& part) {
    const std::uint64_t number = number_in_series(part.name);
    return number >= end || std::ranges::binary_search(used, number);
  });
  return housekeeper.remove_all(*parts.repository(), std::move(unused));
}

}  // namespace ckpt
