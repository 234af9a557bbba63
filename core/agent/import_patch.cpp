#include "core/agent/import_patch.h"

#include <cerrno>
#include <cstring>

namespace ckpt::agent {

struct ImportPatch::Search {
  ImportPatch& patch;
  const char* library;
  std::span<const Hook> hooks;

  static int visit(dl_phdr_info* info, std::size_t /*size*/, void* self) {
    const auto& search = *static_cast<Search*>(self);
    const char* slash = std::strrchr(info->dlpi_name, '/');
    const char* name = slash != nullptr ? slash + 1 : info->dlpi_name;
    if (std::strncmp(name, search.library, std::strlen(search.library)) != 0) return 0;
    for_each_import(*info, [&](const Import& import) { search.collect(import); });
    return 1;
  }

  void collect(const Import& import) const {
    for (const Hook& hook : hooks) {
      if (std::strcmp(import.symbol, hook.symbol) == 0 && patch.count_ < patch.slots_.size())
        patch.slots_[patch.count_++] = {import, *import.slot, hook.function};
    }
  }
};

int ImportPatch::apply(const char* library, std::span<const Hook> hooks) {
  Search search{*this, library, hooks};
  if (count_ == 0) ::dl_iterate_phdr(Search::visit, &search);
  if (count_ == 0) return ENOENT;
  for (const Slot& slot : std::span(slots_).first(count_)) {
    if (slot.import.point_at(slot.hook)) continue;
    const int error_number = errno;
    undo();
    return error_number;
  }
  return 0;
}

void ImportPatch::undo() {
  for (const Slot& slot : std::span(slots_).first(count_)) slot.import.point_at(slot.original);
  count_ = 0;
}

}  // namespace ckpt::agent
