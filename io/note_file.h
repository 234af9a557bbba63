#pragma once

#include "core/store/repository.h"

// A Note as a file, among the hosts of a network file system too.
namespace ckpt {

/// One that another user could have written comes with a doubt.
std::optional<Note> read_note_file(const Path& file);

/// As Repository::swap_note. It makes the file's directory if that is missing.
bool swap_note_file(const Path& file, const std::string& version, const std::string& text);

}  // namespace ckpt
