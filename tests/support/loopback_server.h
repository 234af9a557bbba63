#pragma once

#include "io/directory_repository.h"
#include "transport/tcp/server.h"

namespace ckpt {

inline std::vector<std::string> names_in(Repository& repository) {
  std::vector<std::string> names;
  for (const Listing& listing : repository.list("")) names.push_back(listing.name);
  return names;
}

/// A `ckpt serve` of `directory` inside the test, with a new key at `key_file`.
class LoopbackServer {
 public:
  LoopbackServer(LocalStorage& storage, const Path& directory, const Path& key_file)
      : address_(with_new_key(key_file)),
        handler_(storage, directory, nullptr),
        server_(address_, handler_, stop_.token()),
        thread_(std::async(std::launch::async, [this] { server_.run([] { return true; }); })) {
    address_.port = server_.address().port;
  }
  ~LoopbackServer() { stop_.request(); }

  const PeerAddress& address() const { return address_; }

 private:
  static PeerAddress with_new_key(const Path& key_file) {
    generate_key(key_file);
    return {"127.0.0.1", 0, key_file};
  }

  PeerAddress address_;
  Cancellation::Source stop_;
  RequestHandler handler_;
  Server server_;
  std::future<void> thread_;
};

}  // namespace ckpt
