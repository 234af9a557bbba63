#include "core/tracker/hooks/rebinding.h"

#include <dlfcn.h>

#include <atomic>
#include <cstring>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "core/agent/imports.h"
#include "core/tracker/driver.h"
#include "core/tracker/hooks/entry_points.h"

namespace ckpt::tracker {
namespace {

using agent::Import;

constinit std::atomic<bool> has_deep_binding = false;
// Not a mutex: dlopen's allocator may call dlsym, and a child of fork must not wait for its parent.
constinit std::atomic<bool> is_at_work = false;
constinit std::size_t objects_done = 0;
constinit std::uint64_t unloads_seen = 0;

// With these a library could find the driver, or the driver its kernel module, unseen.
bool is_interposed(std::string_view name) {
  return name == "dlsym" || name == "dlvsym" || name == "dlopen" || name == "ioctl";
}

bool may_bypass(const Import& import) {
  return needs_gate(import.symbol) || (has_deep_binding && is_interposed(import.symbol));
}

struct Suspect {
  std::vector<char> path;
  dl_phdr_info object;
};

struct Search {
  std::vector<Suspect> suspects;
  std::size_t count = 0;

  // New objects join the end of the list, and each unloading moves the later ones forward.
  static int visit(dl_phdr_info* object, std::size_t /*size*/, void* self) {
    auto& search = *static_cast<Search*>(self);
    const std::uint64_t unloads =
        object->dlpi_subs - std::exchange(unloads_seen, object->dlpi_subs);
    objects_done = minus_or_zero(objects_done, unloads);
    if (search.count++ < objects_done) return 0;
    bool is_suspect = false;
    agent::for_each_import(*object,
                           [&](const Import& import) { is_suspect |= may_bypass(import); });
    const char* path = object->dlpi_name;
    if (is_suspect) search.suspects.push_back({{path, path + std::strlen(path) + 1}, *object});
    return 0;
  }
};

// What a library without RTLD_DEEPBIND would call, but by way of the gate. Null to leave it alone.
void* gated_definition(void* library, const char* name) {
  void* own = real_dlsym()(library, name);
  void* global = real_dlsym()(RTLD_DEFAULT, name);
  if (is_interposed(name)) return own == libc_symbol(name) ? global : nullptr;
  if (!is_in_driver(own)) return nullptr;
  return global != nullptr && global != own ? global : stub_for_symbol(own, name);
}

void rebind(const Suspect& suspect) {
  // This waits until the library is fully loaded, and keeps it so. The program's path is empty.
  const char* path = suspect.path.data();
  const std::unique_ptr<void, int (*)(void*)> library(
      ::dlopen(*path != 0 ? path : nullptr, RTLD_LAZY | RTLD_NOLOAD), ::dlclose);
  link_map* map = nullptr;
  if (!library || ::dlinfo(library.get(), RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0 ||
      map->l_addr != suspect.object.dlpi_addr)
    return;
  const bool is_driver = is_in_driver(map->l_ld);
  agent::for_each_import(suspect.object, [&](const Import& import) {
    if (!may_bypass(import) || (is_driver && !is_interposed(import.symbol))) return;
    if (void* function = gated_definition(library.get(), import.symbol)) import.point_at(function);
  });
}

}  // namespace

void expect_deep_binding() { has_deep_binding = true; }

void rebind_imports() {
  if (is_at_work.exchange(true)) return;
  Search search;
  ::dl_iterate_phdr(Search::visit, &search);
  objects_done = search.count;
  for (const Suspect& suspect : search.suspects) rebind(suspect);
  is_at_work = false;
}

void rebind_deep_imports() {
  if (has_deep_binding) rebind_imports();
}

}  // namespace ckpt::tracker
