// The job's sockets. TCP connections with both ends in the job are kept, and the rest closed.

#include "core/resources/kind.h"

namespace ckpt::kinds {
namespace connections {

void find(JobResources& resources) {
  resources.sockets = find_sockets(resources.descriptors);
  try {
    find_outer_unix_sockets(resources.descriptors, resources.sockets);
  } catch (const Error& error) {
    resources.attachments_failure = error;
  }
}

void instruct_criu(const JobResources& resources, CriuDump::Subject& subject) {
  subject.keeps_connections = resources.sockets.has_inner_connections;
}

}  // namespace connections

const Kind kConnections = {.find = connections::find, .instruct_criu = connections::instruct_criu};

}  // namespace ckpt::kinds
