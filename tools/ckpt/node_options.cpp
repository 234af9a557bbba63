#include "tools/ckpt/node_options.h"

#include "core/os/ip_address.h"
#include "core/store/parts.h"

namespace ckpt {
namespace {

std::optional<std::uint64_t> number_setting(const char* name) {
  return leading_number(setting(name));
}

// A batch script also knows how many nodes its job has, but runs on only the first.
std::optional<std::uint64_t> nodes_of_slurm_step() {
  const std::optional<std::uint64_t> nodes = number_setting("SLURM_STEP_NUM_NODES");
  return nodes == number_setting("SLURM_STEP_NUM_TASKS") ? nodes : std::nullopt;
}

// The tasks of an array have IDs of their own.
std::string start_of_slurm_job() {
  const std::string array = setting("SLURM_ARRAY_JOB_ID");
  return array.empty() ? setting("SLURM_JOB_ID") + "." + setting("SLURM_RESTART_COUNT") : array;
}

std::optional<std::string> parse_node_address(const std::string& text) {
  const std::string bytes = ip_bytes(std::string(trimmed(text)));
  if (bytes.find_first_not_of('\0') == std::string::npos) return std::nullopt;
  return ip_text(is_ipv6(text) ? AF_INET6 : AF_INET, bytes.data());
}

}  // namespace

void NodeOptions::declare(CLI::App& app) {
  using cli::add;
  add(app, "--nodes", nodes_,
      "This is one of that many nodes, which are saved and restored together. Implies --track "
      "(default: those of "
      "srun, if it starts one task on each)");
  add(app, "--node-rank", rank_, "Which of them, from 0 (default: $SLURM_NODEID)");
  add(app, "--node-address", address_,
      "Where the other nodes reach this one (default: its address on its default route)",
      cli::Syntax<std::string>{"IP", "one IP address", parse_node_address});
  add(app, "--node-port", port_, "Where node 0 waits for the others (default: any free port)");
  add(app, "--join-timeout", join_patience_, "How long to wait for the other nodes (default: 10m)");
}

std::optional<group::Membership> NodeOptions::membership(Duration step_patience) const {
  const auto require = [](bool condition, const std::string& problem, const char* remedy) {
    if (!condition) throw Error(Outcome::kUsage, problem, remedy);
  };
  const std::uint64_t nodes = nodes_ ? *nodes_ : nodes_of_slurm_step().value_or(1);
  require(nodes >= 1 && nodes <= kNodesMax, fmt::format("--nodes must be from 1 to {}", kNodesMax),
          "Give the number of the job's nodes.");
  require(rank_.value_or(0) < nodes,
          fmt::format("--node-rank must be below --nodes, which is {}", nodes),
          "Number the nodes from 0.");
  if (nodes == 1) return std::nullopt;
  const std::uint64_t rank = rank_ ? *rank_ : number_setting("SLURM_NODEID").value_or(nodes);
  require(rank < nodes, "--nodes needs --node-rank", "Number the nodes from 0.");
  require(port_ <= UINT16_MAX, "--node-port must be below 65536", "Give one such as 29400.");
  require(step_patience > Duration(0) && join_patience_ > Duration(0),
          "--peer-timeout and --join-timeout need a duration above 0", "Give one such as 60s.");
  const std::optional<std::string> address = address_ ? address_ : address_on_default_route();
  require(address.has_value(), "this host has no default route", "Give --node-address.");
  require(!is_foreign_address(*address), *address + " is not an address of this host",
          "Give each node its own --node-address.");
  return group::Membership{{.nodes = static_cast<unsigned>(nodes),
                            .rank = static_cast<unsigned>(rank),
                            .address = *address,
                            .start = start_of_slurm_job()},
                           static_cast<std::uint16_t>(port_),
                           join_patience_,
                           step_patience};
}

}  // namespace ckpt
