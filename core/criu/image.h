#pragma once

#include <algorithm>
#include <array>
#include <protozero/pbf_builder.hpp>
#include <protozero/pbf_message.hpp>
#include <vector>

#include "core/base/bytes.h"
#include "core/criu/fields.h"

// A CRIU image is two magic numbers, then protobuf messages, each after its length. These
// functions throw a protozero::exception.
namespace ckpt::criu_image {

/// An encoded message, or a string. It points into its image.
using Message = protozero::data_view;
inline constexpr std::size_t kMagicBytes = 8;

struct NotUnderstood : protozero::exception {};

/// The message that `bytes` start with, and its length in front.
inline Bytes entry_at(Bytes bytes) {
  if (bytes.size() < 4 || load<std::uint32_t>(bytes) > bytes.size() - 4) throw NotUnderstood();
  return bytes.first(4 + load<std::uint32_t>(bytes));
}

inline Bytes first_entry_of(Bytes image) {
  return entry_at(image.subspan(std::min(kMagicBytes, image.size())));
}

/// The messages of an image, at least one.
inline std::vector<Bytes> entries_of(Bytes image) {
  std::vector<Bytes> entries = {first_entry_of(image)};
  image = image.subspan(kMagicBytes);
  while (!(image = image.subspan(entries.back().size())).empty())
    entries.push_back(entry_at(image));
  return entries;
}

/// Appends one message, which is `message` and then `more`.
inline void append_entry(std::vector<std::byte>& image, Bytes message, Bytes more = {}) {
  const auto length = static_cast<std::uint32_t>(message.size() + more.size());
  for (const Bytes part : {bytes_of(length), message, more}) {
    image.insert(image.end(), part.begin(), part.end());
  }
}

inline Message message_in(Bytes entry) {
  return {reinterpret_cast<const char*>(entry.data()) + 4, entry.size() - 4};
}

/// The messages or strings in `field`.
template <typename Field>
std::vector<Message> children(Message message, Field field) {
  std::vector<Message> found;
  protozero::pbf_message<Field> reader(message);
  while (reader.next(field, protozero::pbf_wire_type::length_delimited)) {
    found.push_back(reader.get_view());
  }
  return found;
}

/// The first of those, or an empty one.
template <typename Field>
Message child(Message message, Field field) {
  const std::vector<Message> found = children(message, field);
  return found.empty() ? Message("") : found[0];
}

/// The numbers in a message. An absent one is 0, and of a repeated one the last counts.
template <typename Field>
class Numbers {
 public:
  explicit Numbers(Message message) {
    for (protozero::pbf_message<Field> reader(message); reader.next();) {
      const auto tag = static_cast<Tag>(reader.tag());
      last_field_ = std::max(last_field_, reader.tag());
      if (tag < values_.size() && reader.wire_type() == protozero::pbf_wire_type::varint) {
        values_[tag] = reader.get_uint64();
      } else {
        has_skipped_ = true;
        reader.skip();
      }
    }
  }

  std::uint64_t operator[](Field field) const { return values_.at(static_cast<Tag>(field)); }
  /// Whether the message has nothing but numbers, and no field after `last`.
  bool ends_by(Field last) const { return !has_skipped_ && last_field_ <= last; }

 private:
  std::array<std::uint64_t, 32> values_{};
  Field last_field_{};
  bool has_skipped_ = false;
};

}  // namespace ckpt::criu_image
