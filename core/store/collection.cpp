#include "core/store/collection.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

namespace ckpt {

std::string Collection::address() const {
  std::string address = repository_->address_of(name_);
  if (address.size() > 1 && address.ends_with('/')) address.pop_back();
  return address;
}

std::vector<std::uint64_t> Collection::numbers_in(const std::vector<Listing>& listed) const {
  std::vector<std::uint64_t> numbers;
  for (const Listing& one : series_in(listed)) numbers.push_back(number_in_series(one.name));
  return numbers;
}

std::string Collection::member_name(std::uint64_t number) const {
  return fmt::format("{}{}snap-{:06}", name_, name_.empty() ? "" : ".", number);
}

std::optional<std::uint64_t> Collection::number_of(const std::string& name) const {
  const std::uint64_t number = number_in_series(name);
  return member_name(number) == name ? std::optional(number) : std::nullopt;
}

std::vector<Listing> Collection::list() const {
  std::vector<Listing> listed = repository_->list(name_);
  const auto is_member = [this](const Listing& one) { return number_of(one.name).has_value(); };
  if (!name_.empty())
    std::erase_if(listed, [&](const Listing& one) { return one.name != name_ && !is_member(one); });
  if (std::ranges::all_of(listed, is_member)) return series_in(std::move(listed));
  std::ranges::stable_sort(listed, [](const Listing& a, const Listing& b) {
    return std::tie(a.summary.created, a.summary.frozen) <
           std::tie(b.summary.created, b.summary.frozen);
  });
  // Among others too, the members of each series take their places in the order of their numbers.
  std::map<std::string, std::vector<std::size_t>> places;
  for (std::size_t i = 0; i < listed.size(); ++i) {
    const std::string series = series_name_of(listed[i].name);
    if (series != listed[i].name || is_member(listed[i]))
      places[is_member(listed[i]) ? name_ : series].push_back(i);
  }
  for (const auto& [series, indices] : places) {
    std::vector<Listing> members;
    for (const std::size_t i : indices) members.push_back(std::move(listed[i]));
    members = Collection(nullptr, series).series_in(std::move(members));
    for (std::size_t i = 0; i < members.size(); ++i) listed[indices[i]] = std::move(members[i]);
  }
  return listed;
}

bool Collection::may_be_series() const {
  const std::string first = member_name(0);
  return repository_->read_note(record_name()) ||
         !series_in(repository_->list(first.substr(0, first.rfind('-') + 1))).empty();
}

std::vector<Listing> Collection::series_in(std::vector<Listing> listed) const {
  std::erase_if(listed, [this](const Listing& one) { return !number_of(one.name); });
  std::ranges::sort(listed, [](const Listing& a, const Listing& b) {
    return a.name.size() != b.name.size() ? a.name.size() < b.name.size() : a.name < b.name;
  });
  return listed;
}

std::string Collection::next_name(const std::vector<Listing>& listed) const {
  std::uint64_t last = 0;
  for (const Listing& one : listed) {
    if (one.name == name_) {
      throw Error(Outcome::kRefused,
                  repository_->address_of(name_) + " is a snapshot, and not a series",
                  "Choose another destination.", ErrorId::kDestinationTaken);
    }
    last = std::max(last, number_of(one.name).value_or(0));
  }
  return member_name(last + 1);
}

std::uint64_t number_in_series(const std::string& address) {
  return leading_number(address.substr(address.rfind('-') + 1)).value_or(0);
}

std::string series_name_of(const std::string& name) {
  const std::string series = name.substr(0, name.rfind(".snap-"));
  return Collection(nullptr, series).series_in({{name}}).empty() ? name : series;
}

}  // namespace ckpt
