#include "core/job/group/address_book.h"

#include <fmt/core.h>

#include "core/store/claim.h"
#include "core/store/peer.h"
#include "core/tracker/address_book.h"

namespace ckpt {

// In its bundle, since the job chooses its book's name, and must not get at another's.
Path address_books_for(const Path& bundle) {
  return bundle.empty() ? tracker::kAddressBooks : bundle / "ckpt-nodes";
}

void make_address_books(const Path& books) {
  namespace fs = std::filesystem;
  if (fs::create_directory(books)) fs::permissions(books, fs::perms(0755));
}

void describe_address_book(const Path& books, const JobResources& job, GroupInfo& group) {
  for (const OpenFile& file : all_files(job.descriptors)) {
    if (!lies_within(file.target, tracker::kAddressBooks)) continue;
    throw Error(Outcome::kUndone, fmt::format("process {} was opening a connection", file.pid),
                "Nothing is needed, unless the next saves fail in the same way.",
                ErrorId::kJobChanged);
  }
  for (const pid_t pid : job.tree) {
    const std::string name = variable_of(pid, tracker::kAddressBookVariable).value_or("");
    if (!is_id(name)) continue;
    group.address_book = name;
    for (const std::string& line : lines_of(books / name)) {
      const std::vector<std::string_view> words = split(line, " ");
      if (words.size() == 3 && words[1] == "0") group.former_addresses.emplace_back(words[0]);
    }
    return;
  }
}

// Two nodes may have had one address in turn, and listen at the same port. The job is likeliest to
// mean the one that had it first.
std::string connection_lines(const std::vector<KnownAt>& nodes,
                             const std::vector<std::string>& addresses) {
  std::map<std::size_t, std::string> by_age;
  for (std::size_t rank = 0; rank < nodes.size(); ++rank) {
    for (std::size_t age = 0; age < nodes[rank].addresses.size(); ++age) {
      for (const std::uint16_t port : nodes[rank].ports)
        by_age[age] += fmt::format("{} {} {}\n", nodes[rank].addresses[age], port, addresses[rank]);
    }
  }
  std::string lines;
  for (const auto& [age, some] : by_age) lines += some;
  return lines;
}

void write_address_book(const Path& books, const std::string& name, ProcessId job,
                        const KnownAt& node, const std::string& address,
                        const std::string& connections) {
  if (!is_id(name)) return;
  std::string text(trimmed(Claim::of(job).text()));
  text += '\n';
  for (const std::string& former : node.addresses)
    text += fmt::format("{} 0 {}\n", former, address);
  make_address_books(books);
  replace_text(books / name, text + connections, false, 0644);
}

void sweep_address_books() {
  const Path books = tracker::kAddressBooks;
  for (const std::string& name : list_directory(books)) {
    const std::vector<std::string> lines = lines_of(books / name);
    const std::optional<Claim> claim = lines.empty() ? std::nullopt : Claim::parse(lines[0]);
    if (is_id(name) && claim && claim->is_known_dead()) ::unlink((books / name).c_str());
  }
}

}  // namespace ckpt
