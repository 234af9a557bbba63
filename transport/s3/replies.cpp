#include "transport/s3/replies.h"

#include <ctime>
#include <pugixml.hpp>

#include "core/format/json_fields.h"

namespace ckpt::s3 {
namespace {

// Empty unless all of it is well formed.
pugi::xml_document parse(std::string_view xml) {
  pugi::xml_document document;
  if (!document.load_buffer(xml.data(), xml.size(), pugi::parse_default, pugi::encoding_utf8))
    document.reset();
  return document;
}

// As RFC 3339 has it.
std::optional<std::int64_t> parse_time(const std::string& text) {
  std::tm fields{};
  const char* rest = ::strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields);
  if (rest == nullptr) return std::nullopt;
  std::tm zone{};
  ::strptime(rest + std::strspn(rest, ".0123456789"), "%z", &zone);
  return ::timegm(&fields) - zone.tm_gmtoff;
}

std::optional<AccessKey> if_whole(const AccessKey& key) {
  return key.id.empty() || key.secret.empty() ? std::nullopt : std::optional(key);
}

}  // namespace

std::optional<Fault> parse_fault(std::string_view xml) {
  const pugi::xml_document document = parse(xml);
  const pugi::xml_node outer = document.child("ErrorResponse");
  const pugi::xml_node error = (outer.empty() ? document.root() : outer).child("Error");
  if (error.empty()) return std::nullopt;
  return Fault{error.child_value("Code"), error.child_value("Message"),
               error.child_value("Region")};
}

std::optional<Page> parse_page(std::string_view xml) {
  const pugi::xml_document document = parse(xml);
  const pugi::xml_node result = document.child("ListBucketResult");
  if (result.empty()) return std::nullopt;
  Page page;
  for (const pugi::xml_node object : result.children("Contents")) {
    const std::optional<std::int64_t> modified = parse_time(object.child_value("LastModified"));
    if (!modified) return std::nullopt;
    page.objects.push_back(
        {object.child_value("Key"), object.child("Size").text().as_ullong(), *modified});
  }
  for (const pugi::xml_node folder : result.children("CommonPrefixes"))
    page.folders.emplace_back(folder.child_value("Prefix"));
  if (!result.child("IsTruncated").text().as_bool()) return page;
  page.next = result.child_value("NextContinuationToken");
  return page.next.empty() ? std::nullopt : std::optional(std::move(page));
}

std::optional<std::string> parse_copied_etag(std::string_view xml) {
  const std::string etag = parse(xml).child("CopyObjectResult").child_value("ETag");
  return etag.empty() ? std::nullopt : std::optional(etag);
}

std::optional<AccessKey> parse_role_key(std::string_view xml) {
  const pugi::xml_document document = parse(xml);
  for (const pugi::xml_node result : document.document_element().children()) {
    const pugi::xml_node key = result.child("Credentials");
    if (key.empty()) continue;
    return if_whole({key.child_value("AccessKeyId"), key.child_value("SecretAccessKey"),
                     key.child_value("SessionToken"), parse_time(key.child_value("Expiration"))});
  }
  return std::nullopt;
}

std::optional<AccessKey> parse_json_key(std::string_view json) {
  if (!has_modest_shape(json)) return std::nullopt;
  const Json object = Json::parse(json, nullptr, false);
  const auto text = [&](const char* name) {
    return object.contains(name) && object[name].is_string() ? object[name].get<std::string>() : "";
  };
  return if_whole({text("AccessKeyId"), text("SecretAccessKey"),
                   text(object.contains("Token") ? "Token" : "SessionToken"),
                   parse_time(text("Expiration"))});
}

}  // namespace ckpt::s3
