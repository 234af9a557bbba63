#pragma once

#include <dlfcn.h>

#include <string>

#include "core/base/error.h"

namespace ckpt {

/// One of the NVIDIA driver's libraries, opened at run time and never closed: they keep threads.
class DriverLibrary {
 public:
  explicit DriverLibrary(const std::string& name)
      : name_(name), handle_(::dlopen(name.c_str(), RTLD_NOW)) {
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
