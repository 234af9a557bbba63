#include "tools/oci/pods/sweep.h"

#include <unistd.h>

#include "core/base/log.h"
#include "core/format/json_fields.h"
#include "core/store/parts.h"
#include "tools/oci/tenants.h"
#include "tools/service/places.h"
#include "tools/service/service.h"

namespace ckpt {
namespace {

// It has a directory for each namespace, and there a file for each container.
constexpr const char* kUsesDirectory = "/var/lib/ckpt-node/uses";

struct Use {
  std::string series;
  std::vector<std::string> owners;
  std::string bundle;      // on the node only
  std::uint64_t time = 0;  // in the register only
};

template <typename Visit>
void fields(Use& use, Visit visit) {
  visit("series", use.series);
  visit("owners", use.owners);
  visit("bundle", use.bundle);
  visit("time", use.time);
}

void remove_empty_directories_of(const Path& series) {
  for (const std::string& name : list_directory(series)) {
    if (is_place_of_parts(name)) ::rmdir((series / name).c_str());
  }
  ::rmdir(series.c_str());
}

class Sweep {
 public:
  Sweep(const std::string& space, Duration age) : tenant_(Tenant::of(space)), age_(age) {}

  void run() {
    if (tenant_.locations.empty()) return;
    service::Request request{service::List()};
    request.apply_environment();
    Monitor monitor(false);
    Pipeline pipeline(monitor, 1);
    service::HostPlaces places(pipeline, request);
    const Collection top = places.collect(parse_location(tenant_.locations[0]).value());
    const std::string name = top.name().empty() ? "pods" : top.name() + ".pods";
    const Note note = top.repository()->read_note(name).value_or(Note());
    // What cannot be trusted removes nothing, and is made anew.
    if (!note.doubt && has_modest_shape(note.text))
      uses_ = try_parse_as<std::vector<Use>>(note.text).value_or(uses_);
    const std::vector<Path> ended = add_this_nodes();
    std::erase_if(uses_, [this](Use& use) { return remove_if_unused(use); });
    const std::string text = uses_.empty() ? "" : to_json_value(uses_).dump();
    // If another node has been quicker, the next sweep makes up for it.
    if (text != note.text && !top.repository()->swap_note(name, note.version, text)) return;
    for (const Path& file : ended) ::unlink(file.c_str());
    if (uses_.empty()) ::rmdir(directory_.c_str());
  }

 private:
  Duration idle_time(const Use& use) const {
    return std::chrono::floor<Duration>(std::chrono::nanoseconds(now_ - std::min(use.time, now_)));
  }

  void renew(Use& use) const {
    std::erase_if(use.owners, [](const auto& owner) { return cluster_api::ask(owner).is_gone(); });
    use.time = now_;
  }

  // Returns the files of the containers that have gone.
  std::vector<Path> add_this_nodes() {
    std::vector<Path> ended;
    for (const std::string& container : list_directory(directory_)) {
      const auto use = try_parse_as<Use>(read_text(directory_ / container).value_or(""));
      if (!use) continue;
      const bool has_ended = stat_of(use->bundle).st_mode == 0;
      if (has_ended) ended.push_back(directory_ / container);
      auto known = std::ranges::find(uses_, use->series, &Use::series);
      if (known == uses_.end()) known = uses_.insert(known, {use->series});
      for (const std::string& owner : use->owners) {
        if (std::ranges::count(known->owners, owner) == 0) known->owners.push_back(owner);
      }
      // Not at each sweep, since all nodes write the one register.
      if (has_ended || idle_time(*known) > age_ / 4) renew(*known);
    }
    return ended;
  }

  bool remove_if_unused(Use& use) const {
    if (!use.owners.empty() && idle_time(use) > age_ / 4) renew(use);
    if (idle_time(use) <= age_) return false;
    try {
      const std::string address = tenant_.confine(use.series);
      remove_series(address);
      if (address.starts_with('/')) remove_empty_directories_of(address);
      log::event("removed " + address + ", which nothing uses");
      return true;
    } catch (const Error& error) {
      log::warning(error.what(), error.remedy());
      return false;
    }
  }

  const Tenant tenant_;
  const Duration age_;
  const Path directory_ = Path(kUsesDirectory) / tenant_.name;
  const std::uint64_t now_ = wall_time();
  std::vector<Use> uses_;
};

}  // namespace

void note_use(const Pod& pod, const std::string& name, const std::string& owner) {
  if (!cluster_api::is_set_up()) return;
  log::if_fails(log::note, [&] {
    const Path directory = Path(kUsesDirectory) / pod.space();
    make_private_directory(directory);
    Use use{name, {owner}, pod.bundle()};
    std::erase(use.owners, "");
    replace_text(directory / pod.container_id(), to_json_value(use).dump());
  });
}

void sweep_namespace(const std::string& space, Duration age) { Sweep(space, age).run(); }

void remove_series(const std::string& address) {
  service::Request request{service::Delete{parse_location(address).value()}};
  request.apply_environment();
  const std::optional<Error> error = service::run(request).error;
  if (error && error->id() != ErrorId::kNoSnapshot && error->id() != ErrorId::kBadPath)
    throw Error(*error);
}

}  // namespace ckpt
