#pragma once

#include <arpa/inet.h>
#include <gtest/gtest.h>
#include <sys/socket.h>

#include "core/os/subprocess.h"
#include "tests/support/data.h"
#include "transport/s3/bucket.h"

namespace ckpt {

/// A real S3 server on loopback, from tools/setup/install-deps.sh. One serves all tests.
class MinioServer {
 public:
  /// If not, the running test is skipped, and a fixture's constructor should return. In CI a skip
  /// would hide that nothing was tested, so there the test fails.
  static bool is_installed() {
    if (std::filesystem::exists(CKPT_MINIO)) return true;
    [] {
      constexpr const char* kReason = "needs minio: see tools/setup/install-deps.sh --test";
      if (const char* ci = std::getenv("CI"); ci != nullptr && *ci != 0) FAIL() << kReason;
      GTEST_SKIP() << kReason;
    }();
    return false;
  }

  static MinioServer& shared() {
    static MinioServer server;
    return server;
  }

  /// Its name is the last part of the directory that the server keeps it in.
  Path make_bucket() const {
    Path directory = scratch_ / ("b" + random_id());
    std::filesystem::create_directory(directory);
    return directory;
  }

  s3::Settings settings() const {
    return s3::Settings([variables = s3::Section{{"AWS_ENDPOINT_URL", url_},
                                                 {"AWS_ACCESS_KEY_ID", "tester"},
                                                 {"AWS_SECRET_ACCESS_KEY", "for-tests"},
                                                 {"HOME", "/nonexistent"}}](const char* name) {
      return variables.contains(name) ? variables.at(name) : "";
    });
  }

 private:
  MinioServer() {
    const std::string address = "127.0.0.1:" + std::to_string(free_port());
    url_ = "http://" + address;
    std::filesystem::create_directories(scratch_ / "");
    process_.emplace(
        Subprocess::Options{{"setpriv", "--pdeathsig", "KILL", CKPT_MINIO, "server", "--address",
                             address, "--certs-dir", scratch_ / ".certs", scratch_ / ""},
                            {"MINIO_ROOT_USER=tester", "MINIO_ROOT_PASSWORD=for-tests",
                             "MINIO_UPDATE=off", "MINIO_BROWSER=off"}});
    s3::Http http("");
    while (!http.send({.url = url_ + "/minio/health/cluster"}).is_good()) {
      if (process_->wait(Duration(20))) throw std::runtime_error("MinIO did not start");
    }
  }

  static int free_port() {
    const UniqueFd socket(::socket(AF_INET, SOCK_STREAM, 0));
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    if (::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size) != 0 ||
        ::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0)
      throw os_error("find a port", errno);
    return ntohs(address.sin_port);
  }

  Scratch scratch_;
  std::string url_;
  std::optional<Subprocess> process_;
};

}  // namespace ckpt
