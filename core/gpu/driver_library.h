#pragma once

#include <dlfcn.h>
#include <sys/stat.h>

#include <string>

#include "core/base/error.h"
#include "core/base/file.h"
#include "core/os/gpu_operator.h"

namespace ckpt {

/// Null, with a reason in dlerror(), if neither the host nor the operator has that library.
inline void* open_driver_library(const std::string& name) {
  if (void* hosts = ::dlopen(name.c_str(), RTLD_NOW)) return hosts;
  const Path root = kOperatorsRoot;
  for (const Path& directory : {root / "usr/lib/x86_64-linux-gnu", root / "usr/lib64"}) {
    if (stat_of(directory / name).st_mode == 0) continue;
    // The libraries open these in /dev, and the driver asks for its compiler by name alone.
    for (const std::string& node : list_directory(root / "dev")) {
      const struct stat status = lstat_of(root / "dev" / node);
      if (node.starts_with("nvidia") && S_ISCHR(status.st_mode))
        ::mknod(("/dev/" + node).c_str(), status.st_mode, status.st_rdev);
    }
    ::dlopen((directory / "libnvidia-ptxjitcompiler.so.1").c_str(), RTLD_LAZY);
    return ::dlopen((directory / name).c_str(), RTLD_NOW);
  }
  return nullptr;
}

/// One of the NVIDIA driver's libraries, opened at run time and never closed: they keep threads.
class DriverLibrary {
 public:
  explicit DriverLibrary(const std::string& name)
      : name_(name), handle_(open_driver_library(name)) {
    if (handle_ == nullptr) {
      throw Error(Outcome::kRefused, std::string("cannot load the NVIDIA driver: ") + ::dlerror(),
                  "Install driver 570 or newer. In a container, set "
                  "NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
                  ErrorId::kNoDriver);
    }
  }

  /// Calls a function that returns a status code. The arguments' types must be the function's.
  template <typename... Arguments>
  int call(const char* function, Arguments... arguments) const {
    return reinterpret_cast<int (*)(Arguments...)>(address_of(function))(arguments...);
  }

  void* address_of(const char* function) const {
    void* address = ::dlsym(handle_, function);
    if (address == nullptr) {
      throw Error(Outcome::kRefused, name_ + " has no " + function,
                  "Install NVIDIA driver 570 or newer.", ErrorId::kNoDriver);
    }
    return address;
  }

 private:
  std::string name_;
  void* handle_;
};

}  // namespace ckpt
