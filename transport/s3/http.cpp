#include "transport/s3/http.h"

#include <curl/curl.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/base/scope_exit.h"
#include "core/format/limits.h"

namespace ckpt::s3 {
namespace {

constexpr long kBufferBytes = 512 * kKiB;
constexpr std::size_t kHeadersMax = 200;
// Less than this within a request's patience counts as no progress.
constexpr curl_off_t kProgressBytes = 16 * kKiB;

// It brings some thirty libraries along, which other commands must not wait for.
struct Curl {
  Curl() { global_init(CURL_GLOBAL_DEFAULT); }

  template <typename Function>
  Function* find(const char* name) const {
    void* symbol = library != nullptr ? ::dlsym(library, name) : nullptr;
    if (symbol != nullptr) return reinterpret_cast<Function*>(symbol);
    throw Error(Outcome::kRefused, "s3:// needs libcurl.so.4, which cannot be loaded",
                "Install libcurl4.", ErrorId::kSystemError);
  }

  void* library = ::dlopen("libcurl.so.4", RTLD_NOW);
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares that name
#define CKPT_CURL(name) decltype(&curl_##name) name = find<decltype(curl_##name)>("curl_" #name)
  CKPT_CURL(global_init);
  CKPT_CURL(easy_init);
  CKPT_CURL(easy_cleanup);
  CKPT_CURL(easy_reset);
  CKPT_CURL(easy_setopt);
  CKPT_CURL(multi_init);
  CKPT_CURL(multi_cleanup);
  CKPT_CURL(multi_add_handle);
  CKPT_CURL(multi_remove_handle);
  CKPT_CURL(multi_perform);
  CKPT_CURL(multi_poll);
  CKPT_CURL(multi_info_read);
  CKPT_CURL(easy_getinfo);
  CKPT_CURL(easy_strerror);
  CKPT_CURL(easy_escape);
  CKPT_CURL(slist_append);
  CKPT_CURL(slist_free_all);
  CKPT_CURL(getdate);
  CKPT_CURL(free);
#undef CKPT_CURL
};

const Curl& curl() {
  static const Curl kCurl;
  return kCurl;
}

struct Transfer {
  const HttpRequest& request;
  CURL* handle = nullptr;
  HttpReply reply;
  std::size_t sent = 0;
  curl_off_t moved = 0;
  Clock::time_point moved_at = Clock::now();
};

std::size_t on_header(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  const std::string_view line(data, size);
  const std::size_t colon = line.find(':');
  if (colon == std::string_view::npos || transfer->reply.headers.size() > kHeadersMax) return size;
  std::string name(line.substr(0, colon));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  transfer->reply.headers[name] = trimmed(line.substr(colon + 1));
  return size;
}

std::size_t on_body(char* data, std::size_t /*one*/, std::size_t size, Transfer* transfer) {
  HttpReply& reply = transfer->reply;
  const MutableBytes into = transfer->request.into;
  curl().easy_getinfo(transfer->handle, CURLINFO_RESPONSE_CODE, &reply.status);
  if (into.empty() || !reply.is_good()) {
    return reply.body.append(data, size).size() <= kManifestBytesMax ? size : 0;
  }
  if (size > into.size() - reply.received) return 0;
  std::memcpy(into.data() + reply.received, data, size);
  reply.received += size;
  return size;
}

std::size_t on_room(char* data, std::size_t /*one*/, std::size_t room, Transfer* transfer) {
  const Bytes rest = transfer->request.body.subspan(transfer->sent);
  const std::size_t count = std::min(room, rest.size());
  std::copy_n(rest.begin(), count, reinterpret_cast<std::byte*>(data));
  transfer->sent += count;
  return count;
}

int on_rewind(Transfer* transfer, curl_off_t offset, int /*origin*/) {
  transfer->sent = static_cast<std::size_t>(offset);
  return CURL_SEEKFUNC_OK;
}

int on_progress(Transfer* transfer, curl_off_t /*total*/, curl_off_t down, curl_off_t /*total*/,
                curl_off_t up) {
  if (down + up - transfer->moved >= kProgressBytes) {
    transfer->moved = down + up;
    transfer->moved_at = Clock::now();
  }
  return 0;
}

// curl_easy_perform would look at a stalled transfer only once a second.
CURLcode perform(CURLM* multi, const Transfer& transfer) {
  constexpr int kLookMilliseconds = 50;
  const HttpRequest& request = transfer.request;
  if (curl().multi_add_handle(multi, transfer.handle) != CURLM_OK) return CURLE_OUT_OF_MEMORY;
  const ScopeExit remove(
      [&, remove_handle = curl().multi_remove_handle] { remove_handle(multi, transfer.handle); });
  for (int count = 0; curl().multi_perform(multi, &count) == CURLM_OK;) {
    if (const CURLMsg* end = curl().multi_info_read(multi, &count)) return end->data.result;
    if (Clock::now() - transfer.moved_at > request.patience ||
        (request.is_unwanted && request.is_unwanted()))
      return CURLE_ABORTED_BY_CALLBACK;
    curl().multi_poll(multi, nullptr, 0, kLookMilliseconds, nullptr);
  }
  return CURLE_OUT_OF_MEMORY;
}

int on_socket(void* /*unused*/, curl_socket_t fd, curlsocktype /*purpose*/) {
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return CURL_SOCKOPT_OK;
}

void throw_if_lasting(CURLcode code, const std::string& url, const std::string& problem) {
  const std::string origin = url.substr(0, url.find('/', sizeof "https://"));
  if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
    throw Error(Outcome::kRefused, fmt::format("cannot trust {}: {}", origin, problem),
                "Check the address, or name its authority's certificate in AWS_CA_BUNDLE.",
                ErrorId::kBadCertificate);
  }
  if (code == CURLE_URL_MALFORMAT || code == CURLE_UNSUPPORTED_PROTOCOL ||
      code == CURLE_WRITE_ERROR) {
    throw Error(Outcome::kRefused,
                fmt::format("cannot use {}: {}", origin,
                            code == CURLE_WRITE_ERROR ? "its answer is too long" : problem),
                "Check that the endpoint is that of an S3 service.", ErrorId::kStoreFailed);
  }
}

}  // namespace

Http::Http(Path authorities) : authorities_(std::move(authorities)) { curl(); }

Http::Handle Http::take_handle() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    return {{curl().multi_init(), [](void* multi) { curl().multi_cleanup(multi); }},
            {curl().easy_init(), curl().easy_cleanup}};
  }
  Handle handle = std::move(idle_.back());
  idle_.pop_back();
  return handle;
}

HttpReply Http::send(const HttpRequest& request) {
  curl_slist* headers = curl().slist_append(nullptr, "Expect:");
  const ScopeExit free_headers([&, free_list = curl().slist_free_all] { free_list(headers); });
  for (const auto& [name, value] : request.headers) {
    if (value.find_first_of("\r\n") != std::string::npos) {
      throw Error(Outcome::kRefused, fmt::format("the value for the header {} has two lines", name),
                  "Check the credentials and the files that they come from.", ErrorId::kBadSetting);
    }
    headers = curl().slist_append(headers, fmt::format("{}: {}", name, value).c_str());
  }
  std::array<char, CURL_ERROR_SIZE> details{};
  Handle handle = take_handle();
  Transfer transfer{request, handle.easy.get()};
  const auto set = [&](CURLoption option, auto value) {
    curl().easy_setopt(handle.easy.get(), option, value);
  };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_CUSTOMREQUEST, request.method.c_str());
  set(CURLOPT_HTTPHEADER, headers);
  set(CURLOPT_USERAGENT, "ckpt/" CKPT_VERSION);
  set(CURLOPT_HTTP_VERSION, static_cast<long>(CURL_HTTP_VERSION_1_1));
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_ERRORBUFFER, details.data());
  set(CURLOPT_CONNECTTIMEOUT_MS, static_cast<long>(request.patience.count()));
  set(CURLOPT_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_UPLOAD_BUFFERSIZE, kBufferBytes);
  set(CURLOPT_SOCKOPTFUNCTION, on_socket);
  set(CURLOPT_HEADERFUNCTION, on_header);
  set(CURLOPT_WRITEFUNCTION, on_body);
  set(CURLOPT_READFUNCTION, on_room);
  set(CURLOPT_SEEKFUNCTION, on_rewind);
  set(CURLOPT_XFERINFOFUNCTION, on_progress);
  set(CURLOPT_NOPROGRESS, 0L);
  for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_READDATA,
                                  CURLOPT_SEEKDATA, CURLOPT_XFERINFODATA})
    set(option, &transfer);
  if (request.method == "PUT" || request.method == "POST") {
    set(CURLOPT_UPLOAD, 1L);
    set(CURLOPT_INFILESIZE_LARGE, static_cast<curl_off_t>(request.body.size()));
  }
  if (request.avoids_proxy) set(CURLOPT_NOPROXY, "*");
  if (!authorities_.empty()) set(CURLOPT_CAINFO, authorities_.c_str());

  const CURLcode code = perform(handle.multi.get(), transfer);
  if (code != CURLE_OK) {
    const std::string problem = code == CURLE_ABORTED_BY_CALLBACK ? "the transfer stalled"
                                : details[0] != '\0'              ? details.data()
                                                                  : curl().easy_strerror(code);
    throw_if_lasting(code, request.url, problem);
    return {.body = problem,
            .moved_at = transfer.moved_at};  // the next try gets another connection
  }
  curl().easy_getinfo(handle.easy.get(), CURLINFO_RESPONSE_CODE, &transfer.reply.status);
  transfer.reply.moved_at = transfer.moved_at;
  curl().easy_reset(handle.easy.get());
  const std::lock_guard lock(mutex_);
  idle_.push_back(std::move(handle));
  return std::move(transfer.reply);
}

std::string percent_encoded(std::string_view text) {
  if (text.empty()) return "";
  const std::unique_ptr<char, void (*)(void*)> encoded(
      curl().easy_escape(nullptr, text.data(), static_cast<int>(text.size())), curl().free);
  if (!encoded) throw std::bad_alloc();
  return encoded.get();
}

std::optional<std::int64_t> parse_http_date(const std::string& text) {
  const std::time_t time = curl().getdate(text.c_str(), nullptr);
  return time >= 0 ? std::optional<std::int64_t>(time) : std::nullopt;
}

}  // namespace ckpt::s3
