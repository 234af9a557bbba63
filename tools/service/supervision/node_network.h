#pragma once

#include "core/policy/group/contact.h"
#include "tools/service/request.h"

namespace ckpt::service {

/// Connects a job's supervisors by TCP and TLS. The key of a connection is made from the
/// invitation's secret and from those of the series, so that being able to read an encrypted series
/// or a server's is not enough to join.
class NodeNetwork final : public group::Network {
 public:
  NodeNetwork(const Location& series, const Settings& settings);

  std::unique_ptr<group::Door> open(const std::string& address, std::uint16_t port) override;
  std::unique_ptr<group::Line> call(const Invitation& invitation) override;

 private:
  Key key_for(const std::string& secret) const;

  std::string series_keys_;
};

}  // namespace ckpt::service
