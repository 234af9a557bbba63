#include "core/os/fence.h"

#include <fmt/core.h>
#include <netinet/in.h>
// After libc's definitions, which the kernel's headers then leave out.
#include <libmnl/libmnl.h>
#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>

#include <cerrno>
#include <functional>

#include "core/base/error.h"
#include "core/base/ranges.h"
#include "core/os/ip_address.h"

namespace ckpt {
namespace {

constexpr const char* kChain = "output";
// Before connection tracking, and so before any translation of the addresses.
constexpr std::int32_t kChainPriority = -450;
// CRIU gives a restored socket its peer's FIN as a packet with this mark.
constexpr std::uint32_t kCriuMark = 0xc114;
constexpr std::size_t kConnectionsPerChange = 512;

// A set's key is the far address, and then the near and far ports as a TCP header has them.
struct IpVersion {
  const char* set;
  std::uint8_t protocol;
  std::uint32_t address_offset;
  std::uint32_t address_bytes;
};
constexpr std::array<IpVersion, 2> kIpVersions = {
    {{"ipv4", NFPROTO_IPV4, 16, 4}, {"ipv6", NFPROTO_IPV6, 24, 16}}};
constexpr std::uint32_t kPortsBytes = 4;

// Changes to one table, which the kernel makes all at once or not at all.
class TableChange {
 public:
  using Fill = std::function<void()>;

  explicit TableChange(const std::string& table) : table_(table) {
    begin(NFNL_MSG_BATCH_BEGIN, 0, AF_UNSPEC);
  }

  // The table's name is the first attribute of every kind of message.
  void message(nf_tables_msg_types type, std::uint16_t flags, const Fill& fill) {
    begin(static_cast<std::uint16_t>((NFNL_SUBSYS_NFTABLES << 8U) | type), flags, NFPROTO_INET);
    text(NFTA_TABLE_NAME, table_.c_str());
    fill();
  }
  void number(std::uint16_t type, std::uint32_t value) {
    mnl_attr_put_u32(header_, type, htonl(value));
  }
  void text(std::uint16_t type, const char* value) { mnl_attr_put_strz(header_, type, value); }
  void data(std::uint16_t type, Bytes value) {
    nest(type, [&] { mnl_attr_put(header_, NFTA_DATA_VALUE, value.size(), value.data()); });
  }
  void nest(std::uint16_t type, const Fill& fill) {
    nlattr* start = mnl_attr_nest_start(header_, type);
    fill();
    mnl_attr_nest_end(header_, start);
  }

  // A rule ends with `verdict` for the packets that get through its `tests`.
  void rule(std::uint32_t verdict, const Fill& tests) {
    message(NFT_MSG_NEWRULE, NLM_F_CREATE | NLM_F_APPEND, [&] {
      text(NFTA_RULE_CHAIN, kChain);
      nest(NFTA_RULE_EXPRESSIONS, [&] {
        tests();
        expression("immediate", [&] {
          number(NFTA_IMMEDIATE_DREG, NFT_REG_VERDICT);
          nest(NFTA_IMMEDIATE_DATA,
               [&] { nest(NFTA_DATA_VERDICT, [&] { number(NFTA_VERDICT_CODE, verdict); }); });
        });
      });
    });
  }
  void expression(const char* name, const Fill& fill) {
    nest(NFTA_LIST_ELEM, [&] {
      text(NFTA_EXPR_NAME, name);
      nest(NFTA_EXPR_DATA, fill);
    });
  }
  void require(nft_meta_keys key, Bytes value) {
    expression("meta", [&] {
      number(NFTA_META_KEY, key);
      number(NFTA_META_DREG, NFT_REG32_00);
    });
    expression("cmp", [&] {
      number(NFTA_CMP_SREG, NFT_REG32_00);
      number(NFTA_CMP_OP, NFT_CMP_EQ);
      data(NFTA_CMP_DATA, value);
    });
  }
  void load(nft_payload_bases header, std::uint32_t offset, std::uint32_t bytes,
            std::uint32_t key_offset) {
    expression("payload", [&] {
      number(NFTA_PAYLOAD_DREG, NFT_REG32_00 + key_offset / NFT_REG32_SIZE);
      number(NFTA_PAYLOAD_BASE, header);
      number(NFTA_PAYLOAD_OFFSET, offset);
      number(NFTA_PAYLOAD_LEN, bytes);
    });
  }

  // The kernel has made the changes when send() returns, and answers only to say what failed.
  void commit(int netlink) {
    begin(NFNL_MSG_BATCH_END, 0, AF_UNSPEC);
    int error_number = 0;
    if (::send(netlink, buffer_.data(), used_ + header_->nlmsg_len, 0) < 0) {
      error_number = errno;
    } else if (::recv(netlink, buffer_.data(), buffer_.size(), MSG_DONTWAIT) > 0) {
      const auto* reply = reinterpret_cast<const nlmsghdr*>(buffer_.data());
      error_number = -static_cast<const nlmsgerr*>(mnl_nlmsg_get_payload(reply))->error;
    }
    if (error_number != 0) throw refusal(error_number);
  }

  static Error refusal(int error_number) {
    return {Outcome::kRefused,
            os_error("hold back the packets between the job's nodes", error_number).what(),
            "A job on several nodes needs Linux 5.12 or newer with nf_tables, and CAP_NET_ADMIN.",
            ErrorId::kNetworkUnusable};
  }

 private:
  void begin(std::uint16_t type, std::uint16_t flags, std::uint8_t family) {
    if (header_ != nullptr) used_ += header_->nlmsg_len;
    header_ = mnl_nlmsg_put_header(&buffer_[used_]);
    header_->nlmsg_type = type;
    header_->nlmsg_flags = NLM_F_REQUEST | flags;
    *static_cast<nfgenmsg*>(mnl_nlmsg_put_extra_header(header_, sizeof(nfgenmsg))) = {
        family, NFNETLINK_V0, htons(family == AF_UNSPEC ? NFNL_SUBSYS_NFTABLES : 0)};
  }

  const std::string& table_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(64 * kConnectionsPerChange);
  std::size_t used_ = 0;
  nlmsghdr* header_ = nullptr;
};

void drop_those_in_set(TableChange& change, const IpVersion& version) {
  change.message(NFT_MSG_NEWSET, NLM_F_CREATE, [&] {
    change.text(NFTA_SET_NAME, version.set);
    change.number(NFTA_SET_KEY_LEN, version.address_bytes + kPortsBytes);
    change.number(NFTA_SET_ID, version.protocol);
  });
  change.rule(NF_DROP, [&] {
    change.require(NFT_META_NFPROTO, bytes_of(version.protocol));
    change.require(NFT_META_L4PROTO, bytes_of(std::uint8_t{IPPROTO_TCP}));
    change.load(NFT_PAYLOAD_NETWORK_HEADER, version.address_offset, version.address_bytes, 0);
    change.load(NFT_PAYLOAD_TRANSPORT_HEADER, 0, kPortsBytes, version.address_bytes);
    change.expression("lookup", [&] {
      change.text(NFTA_LOOKUP_SET, version.set);
      change.number(NFTA_LOOKUP_SET_ID, version.protocol);
      change.number(NFTA_LOOKUP_SREG, NFT_REG32_00);
    });
  });
}

void add_to_set(TableChange& change, const IpVersion& version, std::span<const std::string> keys) {
  change.message(NFT_MSG_NEWSETELEM, NLM_F_CREATE, [&] {
    change.text(NFTA_SET_ELEM_LIST_SET, version.set);
    change.nest(NFTA_SET_ELEM_LIST_ELEMENTS, [&] {
      for (const std::string& key : keys)
        change.nest(NFTA_LIST_ELEM, [&] { change.data(NFTA_SET_ELEM_KEY, text_bytes(key)); });
    });
  });
}

}  // namespace

Fence::Fence()
    : table_("ckpt-" + random_id()),
      netlink_(::socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_NETFILTER)) {
  if (!netlink_) throw TableChange::refusal(errno);
  TableChange change(table_);
  change.message(NFT_MSG_NEWTABLE, NLM_F_CREATE,
                 [&] { change.number(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER); });
  change.message(NFT_MSG_NEWCHAIN, NLM_F_CREATE, [&] {
    change.text(NFTA_CHAIN_NAME, kChain);
    change.text(NFTA_CHAIN_TYPE, "filter");
    change.nest(NFTA_CHAIN_HOOK, [&] {
      change.number(NFTA_HOOK_HOOKNUM, NF_INET_LOCAL_OUT);
      change.number(NFTA_HOOK_PRIORITY, static_cast<std::uint32_t>(kChainPriority));
    });
  });
  change.rule(NF_ACCEPT, [&] { change.require(NFT_META_MARK, bytes_of(kCriuMark)); });
  for (const IpVersion& version : kIpVersions) drop_those_in_set(change, version);
  change.commit(netlink_.get());
}

void Fence::hold(std::span<const TcpEnds> connections) {
  for (const IpVersion& version : kIpVersions) {
    std::vector<std::string> keys;
    for (const auto& [near, far] : connections) {
      std::string key = ip_bytes(far.address);
      if (key.size() != version.address_bytes) continue;
      const std::array ports = {htons(near.port), htons(far.port)};
      keys.push_back(key.append(reinterpret_cast<const char*>(ports.data()), kPortsBytes));
    }
    for (const std::span<std::string> some : batches_of(keys, kConnectionsPerChange)) {
      TableChange change(table_);
      add_to_set(change, version, some);
      change.commit(netlink_.get());
    }
  }
}

void Fence::lift() {
  TableChange change(table_);
  for (const IpVersion& version : kIpVersions)
    change.message(NFT_MSG_DELSETELEM, 0,
                   [&] { change.text(NFTA_SET_ELEM_LIST_SET, version.set); });
  change.commit(netlink_.get());
}

}  // namespace ckpt
