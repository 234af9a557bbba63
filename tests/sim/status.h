#pragma once

namespace sim {

/// CUresult values.
enum Status : int {
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNoDevice = 100,
  kInvalidContext = 201,
  kOperatingSystem = 304,
  kIllegalState = 401,
  kNotFound = 500,
  kNotReady = 600,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kForbiddenInCapture = 900,
  kCaptureInvalidated = 901,
  kUnknown = 999,
};

}  // namespace sim
