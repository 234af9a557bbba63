#include "tools/oci/pods/pod_group.h"

#include <fmt/core.h>

#include <thread>

#include "core/job/group/address_book.h"
#include "core/os/fence.h"
#include "core/os/ip_address.h"
#include "core/os/namespaces.h"
#include "core/store/parts.h"
#include "core/tracker/address_book.h"
#include "tools/oci/tracking.h"
#include "tools/service/service.h"
#include "tools/service/supervision/node_network.h"

namespace ckpt {
namespace {

// A minder is silent while it waits for the kubelet to report how its container has ended.
constexpr Duration kGroupLeaseTerm = 2 * kUsualLeaseTerm;
// Each container has a directory of books to itself, and its variables must be its original's.
constexpr const char* kPodsAddressBook = "0000000000000000";
constexpr const char* kWayOutOfGroup =
    "If the pods do not depend on each other, give them the annotation ckpt/group: \"false\".";

// Minders talk from node to node. A pod's network goes as soon as its container has ended, which is
// before its minder can tell the others with what status.
class NetworkOfHosts final : public group::Network {
 public:
  NetworkOfHosts(std::string address, const Location& series, const service::Settings& settings)
      : address_(std::move(address)), network_(series, settings) {}

  std::unique_ptr<group::Door> open(const std::string& /*pods_address*/,
                                    std::uint16_t port) override {
    return network_.open(address_, port);
  }
  std::unique_ptr<group::Line> call(const Invitation& invitation) override {
    return network_.call(invitation);
  }

 private:
  const std::string address_;
  service::NodeNetwork network_;
};

void ask_until_told(const char* subject, const std::function<bool()>& ask) {
  for (const Clock::time_point end = Clock::now() + cluster_api::kPatience; !ask();
       std::this_thread::sleep_for(std::chrono::seconds(1))) {
    if (Clock::now() >= end) throw cluster_api::silence_on(subject);
  }
}

struct IndexedJob {
  std::string uid;
  unsigned completions = 0;
  unsigned parallelism = 0;
  std::string completed;  // such as "1,3-5"
};

std::optional<IndexedJob> indexed_job_of(const Pod& pod) {
  const std::string path = pod.owner();
  if (!path.starts_with("/apis/batch/") || pod.index().empty()) return std::nullopt;
  cluster_api::Answer job;
  ask_until_told("how many pods the Job has",
                 [&] { return (job = cluster_api::ask(path)).is_good(); });
  const auto field = [&](const char* pointer, const auto& otherwise) {
    return job.body.value(nlohmann::json::json_pointer(pointer), otherwise);
  };
  if (field("/spec/completionMode", std::string()) != "Indexed") return std::nullopt;
  return IndexedJob{field("/metadata/uid", std::string()), field("/spec/completions", 0U),
                    field("/spec/parallelism", 0U),
                    field("/status/completedIndexes", std::string())};
}

Location series_with(const PodLaunch& launch, const std::string& suffix) {
  return parse_location(launch.admit(launch.series_named("continue", suffix))).value();
}

Prospects inquire_about(const Location& series) {
  service::Request request{
      service::TendSeries{series, Writer::here(kUsualLeaseTerm, false), Inquiry()}};
  request.apply_environment();
  const service::Result result = service::run(request);
  if (result.error) throw cannot_start_from(series.address(), *result.error);
  return result.prospects;
}

// What is stored comes first, so that no change to the Job makes its pods start from nothing.
bool is_saved_together(const PodLaunch& launch, const IndexedJob& job) {
  const Prospects shared = inquire_about(series_with(launch, PodGroup::kSeriesSuffix));
  if (!shared.writer.empty() && !shared.is_finished) return true;
  if (job.completions < 2 || job.parallelism < job.completions) return false;
  // Pod 0 stands for the others, so that one without a series of its own decides as they do.
  for (const std::string& index : std::set<std::string>{"0", launch.pod.index()}) {
    const Location own = series_with(launch, index);
    if (inquire_about(own).writer.empty()) continue;
    launch.pod.inform("SavedAlone",
                      fmt::format("Each pod is saved by itself, since there is the series {}. To "
                                  "have them saved together, give ckpt/continue another name.",
                                  own.address()));
    return false;
  }
  return true;
}

void refuse_unless_all_can_run(const IndexedJob& job, std::uint64_t rank) {
  if (job.completions > kNodesMax || rank >= job.completions) {
    throw Error(Outcome::kRefused,
                fmt::format("this is pod {} of {}, and a group has up to {}, numbered from 0", rank,
                            job.completions, kNodesMax),
                kWayOutOfGroup, ErrorId::kSeveralNodes);
  }
  if (job.completed.empty()) return;
  throw Error(Outcome::kRefused,
              fmt::format("the Job's pods can only be continued together, and it will not start "
                          "those again that have succeeded: {:.100}",
                          job.completed),
              fmt::format("Create the Job anew, and all go on from their newest snapshot. {}",
                          kWayOutOfGroup),
              ErrorId::kSeveralNodes);
}

// Nothing for a pod in its host's.
std::optional<Path> network_of(const Pod& pod) {
  const auto spec =
      nlohmann::json::parse(read_text(pod.bundle() / ContainerSpec::kFileName).value_or(""));
  for (const nlohmann::json& one : cluster_api::part_of(spec, "/linux/namespaces")) {
    if (one.value("type", "") == "network" && one.contains("path")) return one.value("path", "");
  }
  return std::nullopt;
}

// The API server learns it only after the pod's containers have started.
std::string address_of_pod(const Pod& pod) {
  const std::optional<Path> network = network_of(pod);
  std::optional<std::string> address;
  Namespaces::create({.network = network}).run([&] {
    const Fence trial;  // the first save may be hours away
    address = network ? address_on_default_route() : pod.host_address();
  });
  if (address) return *address;
  throw Error(Outcome::kRefused, "the pod has no default route, which would show its address",
              fmt::format("Give its network one. {}", kWayOutOfGroup), ErrorId::kNetworkUnusable);
}

}  // namespace

std::optional<PodGroup> PodGroup::of(const PodLaunch& launch) {
  Pod& pod = launch.pod;
  // An init container ends in each pod by itself, and runs again in a replacement alone.
  if (pod.choice("group", {"true", "false"}) == "false" ||
      pod.role_of(pod.container_name()) != Pod::Role::kMain)
    return std::nullopt;
  const std::optional<IndexedJob> job = indexed_job_of(pod);
  if (!job || !is_saved_together(launch, *job)) return std::nullopt;
  const std::uint64_t rank = leading_number(pod.index()).value_or(kNodesMax);
  refuse_unless_all_can_run(*job, rank);
  ask_until_told("at which address the pod's node is", [&] {
    if (pod.host_address().empty()) pod.look_up();
    return !pod.host_address().empty();
  });
  return PodGroup({.nodes = job->completions,
                   .rank = static_cast<unsigned>(rank),
                   .address = address_of_pod(pod),
                   .start = job->uid},
                  pod.host_address(), series_with(launch, kSeriesSuffix));
}

void PodGroup::add_address_book(const Path& bundle) {
  const Path file = bundle / ContainerSpec::kFileName;
  nlohmann::json spec = nlohmann::json::parse(read_text(file).value_or(""));
  const Path books = address_books_for(bundle);
  make_address_books(books);
  spec["process"]["env"].push_back(
      fmt::format("{}={}", tracker::kAddressBookVariable, kPodsAddressBook));
  spec["mounts"].push_back(read_only_bind(books, tracker::kAddressBooks));
  replace_text(file, spec.dump());
}

supervisor::Ending PodGroup::supervise(supervisor::Plan plan, supervisor::Crew& crew,
                                       supervisor::Bell& bell, supervisor::Ward& ward,
                                       Clock::time_point deadline) const {
  plan.lease_term = kGroupLeaseTerm;
  service::Request request{service::List()};
  request.apply_environment();
  NetworkOfHosts network(host_address_, series_, request.settings);
  const group::Membership membership{
      .application = application_,
      .join_patience = std::chrono::ceil<Duration>(deadline - Clock::now()),
      .step_patience = request.settings.peer_timeout};
  const group::Node node{plan, membership, network, crew, bell, ward};
  supervisor::Ending ending = group::take_part(node);
  // Their own remedies name options of `ckpt run`.
  if (const std::optional<Error> error = ending.error) {
    const auto advise = [&](const std::string& remedy) {
      ending.error = Error(error->outcome(), error->what(), remedy, error->id());
    };
    if (error->id() == ErrorId::kNodeLost)
      advise("Nothing is needed, if the Job starts all its pods again.");
    if (error->id() == ErrorId::kNodeSilent) {
      advise(
          fmt::format("Each pod of the Job is a node. Check that all can run at once, and that "
                      "their hosts reach each other at any TCP port. {}",
                      kWayOutOfGroup));
    }
  }
  return ending;
}

}  // namespace ckpt
