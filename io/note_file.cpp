#include "io/note_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

#include "core/base/wait.h"
#include "core/os/lock_file.h"
#include "io/layout.h"

namespace ckpt {
namespace {

// A holder only writes one small file.
constexpr Duration kNoteLockPatience = std::chrono::seconds(30);

LockFile lock_note_file(const Path& file) {
  const Path path = file.string() + ".lock";
  for (WaitNotice notice("another command to finish with " + file.string());; notice.tick()) {
    if (std::optional<LockFile> lock = LockFile::try_acquire(path)) return std::move(*lock);
    if (notice.stalled_for() > kNoteLockPatience) {
      throw Error(Outcome::kUndone, "another process keeps " + path.string() + " locked",
                  "Let it finish or end it, on whichever host it runs, and try again.",
                  ErrorId::kInUse);
    }
    std::this_thread::sleep_for(Duration(1));
  }
}

}  // namespace

// By opening it, since NFS answers stat(2) from its cache.
std::optional<Note> read_note_file(const Path& file) {
  const UniqueFd fd = try_open(file, O_RDONLY | O_NOFOLLOW | O_NONBLOCK);
  if (!fd && errno == ENOENT) return std::nullopt;
  if (!fd) throw os_error("read " + file.string(), errno).as(Outcome::kRefused);
  Note note{read_up_to(fd.get(), kNoteBytesMax, file)};
  note.version = to_hex(hash_of(text_bytes(note.text)));
  if (!is_ours(stat_of(fd.get()))) {
    note.doubt = Error(Outcome::kRefused, "another user could have written " + file.string(),
                       "Choose a new directory, on a file system that keeps root's ownership and "
                       "modes.",
                       ErrorId::kUntrusted);
  }
  return note;
}

bool swap_note_file(const Path& file, const std::string& version, const std::string& text) {
  make_directories_durably(file.parent_path());
  const LockFile lock = lock_note_file(file);
  if (read_note_file(file).value_or(Note()).version != version) return false;
  if (!text.empty()) {
    replace_text(file, text, true);
  } else if (::unlink(file.c_str()) != 0 && errno != ENOENT) {
    throw os_error("remove " + file.string(), errno);
  }
  return true;
}

}  // namespace ckpt
