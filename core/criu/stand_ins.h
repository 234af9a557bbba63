#pragma once

#include <map>
#include <string>
#include <vector>

#include "core/criu/pages.h"

namespace ckpt {

/// What a restored job gets in place of files that CRIU cannot open again, or would get wrong.
struct StandIns {
  struct ForDescriptor {
    pid_t pid = 0;
    int fd = 0;
    int ours = -1;
  };

  std::map<std::string, int> by_name;  ///< Our descriptors, by CRIU's name for each file.
  /// Of any kind, whatever the file was. Every copy of that descriptor gets it too.
  std::vector<ForDescriptor> by_descriptor;
  std::map<std::string, std::string> paths;  ///< Where to open what CRIU knows only by a name.

  /// All our descriptors, by the names that CRIU's files have after put_in_stand_ins.
  std::map<std::string, int> inherited() const;
};

void put_in_stand_ins(CriuFiles& files, const StandIns& stand_ins);

/// The ID in files.img of each descriptor of a process, by its number.
std::map<int, std::uint64_t> file_ids_of(const CriuFiles& files, pid_t pid);

}  // namespace ckpt
