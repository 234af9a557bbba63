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

Pruned remove_unused_parts(Housekeeper& housekeeper, const Collection& series,
                           const Collection& parts, std::uint64_t end) {
  const std::vector<std::uint64_t> used = series.numbers_in(series.list());
  // A shared directory may show this host an old listing.
  if (end != kAllParts && !std::ranges::binary_search(used, end)) return {};
  std::vector<Listing> unused = parts.series_in(parts.list());
  std::erase_if(unused, [&](const Listing& part) {
    const std::uint64_t number = number_in_series(part.name);
    return number >= end || std::ranges::binary_search(used, number);
  });
  return housekeeper.remove_all(*parts.repository(), std::move(unused));
}

}  // namespace ckpt
