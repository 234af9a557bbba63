#pragma once

#include "core/resources/job_resources.h"

// ckpt's side of core/tracker/address_book.h.
namespace ckpt {

/// What the job may believe of one of its nodes.
struct KnownAt {
  std::vector<std::string> addresses;  ///< All that the node has had, the first start's first.
  std::vector<std::uint16_t> ports;    ///< That it listens at.
};

/// The directory that a job sees as tracker::kAddressBooks, if it is a container with that bundle.
/// Without one, it is the host's.
Path address_books_for(const Path& bundle);
/// Makes that directory, so that any user can read it.
void make_address_books(const Path& books);

/// Notes in `group` which book the frozen job uses, and which of the node's addresses are in it.
/// Throws if the job is just reading it, since a restore would then need that very file.
void describe_address_book(const Path& books, const JobResources& job, GroupInfo& group);

/// The lines that all nodes' books have, if the nodes are now at `addresses`.
std::string connection_lines(const std::vector<KnownAt>& nodes,
                             const std::vector<std::string>& addresses);

/// Writes the book `name` of the node that is now at `address`. It stays for as long as `job` runs.
void write_address_book(const Path& books, const std::string& name, ProcessId job,
                        const KnownAt& node, const std::string& address,
                        const std::string& connections);

/// Removes the host's books whose jobs have ended.
void sweep_address_books();

}  // namespace ckpt
