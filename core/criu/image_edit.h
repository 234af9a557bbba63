#pragma once

#include <optional>
#include <string>

#include "core/criu/image.h"
#include "core/criu/pages.h"

// Changing CRIU's images. Fields that ckpt does not know are kept. As those of image.h, these
// functions throw a protozero::exception.
namespace ckpt::criu_image {

/// A copy of a message, to be changed.
template <typename Field>
class Edit {
 public:
  explicit Edit(Message message = "") : text_(message.to_string()) {}

  Edit& erase(Field field) {
    std::string kept;
    for (protozero::pbf_message<Field> reader(text_); reader.length() > 0;) {
      const char* start = reader.data().data();
      reader.next();
      const bool is_kept = reader.tag() != field;
      reader.skip();
      if (is_kept) kept.append(start, reader.data().data());
    }
    text_ = std::move(kept);
    return *this;
  }
  /// One more of a repeated field.
  Edit& add(Field field, std::uint64_t number) {
    protozero::pbf_builder<Field>(text_).add_uint64(field, number);
    return *this;
  }
  Edit& set(Field field, std::uint64_t number) { return erase(field).add(field, number); }
  /// A string, or an encoded message.
  Edit& set(Field field, const std::string& bytes) {
    protozero::pbf_builder<Field>(erase(field).text_).add_bytes(field, bytes);
    return *this;
  }

  std::string text() const { return text_; }

 private:
  std::string text_;
};

/// The messages of the image `name`; none if it is missing or empty.
inline std::vector<Message> messages_of(const CriuFiles& files, const std::string& name) {
  std::vector<Message> messages;
  const auto image = files.find(name);
  if (image == files.end() || image->second.size() <= kMagicBytes) return messages;
  for (const Bytes entry : entries_of(image->second)) messages.push_back(message_in(entry));
  return messages;
}

/// What is to replace a message: nothing to keep it, and an empty string to drop it.
using Replacement = std::optional<std::string>;

/// Passes each message of the image `name` through `change`.
template <typename Change>
void change_messages(CriuFiles& files, const std::string& name, Change change) {
  const std::vector<Message> messages = messages_of(files, name);
  if (messages.empty()) return;
  std::vector<std::byte>& image = files.at(name);
  std::vector<std::byte> changed(image.begin(), image.begin() + kMagicBytes);
  for (const Message& message : messages) {
    const Replacement replacement = change(message);
    const std::string text = replacement ? *replacement : message.to_string();
    if (!text.empty()) append_entry(changed, text_bytes(text));
  }
  image = std::move(changed);
}

/// The same for the part `kind` of those entries in files.img that have one.
template <typename Change>
void change_files(CriuFiles& files, FileEntry kind, Change change) {
  change_messages(files, "files.img", [&](Message entry) -> Replacement {
    const Message part = child(entry, kind);
    const Replacement replacement = part.empty() ? Replacement() : change(part);
    if (!replacement) return std::nullopt;
    return Edit<FileEntry>(entry).set(kind, *replacement).text();
  });
}

/// Gives each area of a process the flags that `change` returns for its Numbers<VmaEntry>.
template <typename Change>
void change_area_flags(CriuFiles& files, pid_t pid, Change change) {
  change_messages(files, "mm-" + std::to_string(pid) + ".img", [&](Message memory) {
    std::string text = Edit<MmEntry>(memory).erase(MmEntry::kVmas).text();
    for (const Message& area : children(memory, MmEntry::kVmas)) {
      const std::uint64_t flags = change(Numbers<VmaEntry>(area));
      protozero::pbf_builder<MmEntry>(text).add_bytes(
          MmEntry::kVmas, Edit<VmaEntry>(area).set(VmaEntry::kFlags, flags).text());
    }
    return text;
  });
}

}  // namespace ckpt::criu_image
