#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <vector>

#include "bench/synthetic.h"
#include "core/base/error.h"
#include "core/base/file.h"

namespace ckpt {

using Data = std::vector<std::byte>;

/// A directory that goes away with the test.
class Scratch {
 public:
  explicit Scratch(const Path& parent = std::filesystem::temp_directory_path()) {
    std::string name = parent / "ckpt-unit-XXXXXX";
    path_ = ::mkdtemp(name.data());
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { remove_tree(path_); }

  const Path& path() const { return path_; }
  Path operator/(const Path& name) const { return path_ / name; }

  void put(const Path& name, const std::string& text) const {
    std::filesystem::create_directories((path_ / name).parent_path());
    std::ofstream(path_ / name) << text;
  }

 private:
  Path path_;
};

/// "<exit code>: <message>" of the Error that `action` throws; empty if it throws none.
template <typename Action>
std::string failure_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return std::to_string(static_cast<int>(error.outcome())) + ": " + error.what();
  }
  return "";
}

}  // namespace ckpt
