#include "core/encryption/key.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/rand.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "core/base/error.h"
#include "core/base/log.h"
#include "core/base/scope_exit.h"

namespace ckpt {

constexpr const char* kHexDigits = "0123456789abcdefABCDEF";

std::optional<Path> encryption_key_of_environment() {
  constexpr const char* kVariable = "CKPT_ENCRYPT_KEY";
  if (std::getenv(kVariable) == nullptr) return std::nullopt;
  if (const Path path = setting(kVariable); !path.empty()) return std::filesystem::absolute(path);
  throw Error(Outcome::kRefused, "CKPT_ENCRYPT_KEY is set, but blank",
              "Set it to the path of the key. To do without encryption, unset it.",
              ErrorId::kBadKey);
}

void generate_key(const Path& path) {
  Key key{};
  if (RAND_bytes(key.data(), key.size()) != 1) throw os_error("get random bytes", EIO);
  const UniqueFd fd = try_open(path, O_WRONLY | O_CREAT | O_EXCL);
  if (!fd && errno == EEXIST) {
    throw Error(Outcome::kRefused, path.string() + " exists",
                "Choose another name, or delete it first.", ErrorId::kDestinationTaken);
  }
  if (!fd) throw os_error("create " + path.string(), errno);
  ScopeExit discard([&] { ::unlink(path.c_str()); });
  write_all(fd.get(), text_bytes(fmt::format("{:02x}\n", fmt::join(key, ""))), path);
  sync_file(fd.get(), path);
  discard.dismiss();
}

std::optional<Key> key_in(const Path& path) {
  if (path.empty()) return std::nullopt;
  const UniqueFd fd = try_open(path, O_RDONLY);
  if (const std::string name = path.filename();
      !fd && name.size() == 2 * sizeof(Key) &&
      name.find_first_not_of(kHexDigits) == std::string::npos) {
    throw Error(Outcome::kRefused, "a key was given in the place of its file's name",
                "Put it in a file that only you can read, and name that.", ErrorId::kBadKey);
  }
  if (!fd) throw os_error("read the key " + path.string(), errno).as(Outcome::kRefused);
  std::string text = read_up_to(fd.get(), 4 * kKiB, path);
  // Editors and shells add white space, a byte order mark, or the zeros of UTF-16.
  std::erase_if(text, [](char c) {
    return std::string_view(" \t\r\n\xef\xbb\xbf\xff\xfe\0", 10).find(c) != std::string_view::npos;
  });
  Key key{};
  if (text.size() != 2 * key.size() || text.find_first_not_of(kHexDigits) != std::string::npos) {
    throw Error(Outcome::kRefused, path.string() + " is not a key",
                "It must hold 64 hex digits, with no comment or quotes. `ckpt keygen FILE` makes a "
                "new one.",
                ErrorId::kBadKey);
  }
  for (std::size_t i = 0; i < key.size(); ++i) {
    key[i] = static_cast<unsigned char>(leading_number(text.substr(2 * i, 2), 16).value_or(0));
  }
  if (const mode_t mode = stat_of(fd.get()).st_mode; S_ISREG(mode) && (mode & 077U) != 0) {
    log::note(fmt::format("other users can get at the key; run `chmod 600 '{}'`", path.string()));
  }
  return key;
}

}  // namespace ckpt
