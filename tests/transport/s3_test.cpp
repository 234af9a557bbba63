#include <gmock/gmock.h>

#include "core/store/location.h"
#include "tests/support/data.h"
#include "transport/s3/replies.h"
#include "transport/s3/settings.h"

namespace ckpt::s3 {
namespace {

using testing::HasSubstr;
using testing::Not;

class S3Settings : public testing::Test {
 protected:
  Settings settings(const std::string& config, Section variables = {}) {
    scratch_.put(".aws/config", config);
    variables["HOME"] = scratch_ / "";
    return Settings(
        [=](const char* name) { return variables.contains(name) ? variables.at(name) : ""; });
  }

  Scratch scratch_;
};

TEST_F(S3Settings, AddressesABucketAsTheAwsToolsDo) {
  const auto url = [&](const std::string& config, const char* bucket, const Section& variables) {
    return settings("[default]\n" + config, variables).endpoint_of_bucket(bucket).url();
  };
  EXPECT_EQ(url("", "b", {}), "https://b.s3.us-east-1.amazonaws.com");
  EXPECT_EQ(url("region=eu-west-1", "a.b", {}), "https://s3.eu-west-1.amazonaws.com/a.b");
  EXPECT_EQ(url("region=x\ns3 =\n  addressing_style = path", "b", {{"AWS_REGION", "cn-north-1"}}),
            "https://s3.cn-north-1.amazonaws.com.cn/b");
  EXPECT_EQ(url("endpoint_url = http://h:1/x/", "b", {}), "http://h:1/x/b");
  EXPECT_EQ(url("endpoint_url=http://no\nservices=s\n[services s]\ns3=\n\tendpoint_url=http://h",
                "b", {}),
            "http://h/b");
  EXPECT_EQ(url("s3=\n addressing_style=virtual", "b",
                {{"AWS_ENDPOINT_URL", "http://no"}, {"AWS_ENDPOINT_URL_S3", "https://h"}}),
            "https://b.h");
}

TEST_F(S3Settings, ReadsFilesAsPeopleSaveThem) {
  const std::string text =
      "\xef\xbb\xbf# mine\r\n[profile  a ] ; note\r\n  Region = r  # there\r\n";
  EXPECT_EQ(settings(text, {{"AWS_PROFILE", "a"}}).region(), "r");
  EXPECT_THAT(failure_of([&] { settings(text, {{"AWS_PROFILE", "b"}}); }), HasSubstr("\"b\""));
  const std::string failure = failure_of([&] { settings("[default]\n\nSECRET\n"); });
  EXPECT_THAT(failure, HasSubstr("line 3"));
  EXPECT_THAT(failure, Not(HasSubstr("SECRET")));
  EXPECT_THAT(
      failure_of([&] { settings("[default]\nendpoint_url=http://u:SECRET@h").endpoint_of("s3"); }),
      testing::AllOf(HasSubstr("endpoint"), Not(HasSubstr("SECRET"))));
}

TEST(S3Replies, TimesHeedTheirZones) {
  for (const char* time : {"1970-01-02T00:00:00Z", "1970-01-02T01:30:00.123+01:30"}) {
    const std::string json = R"({"AccessKeyId":"a","SecretAccessKey":"b","Expiration":")";
    EXPECT_EQ(parse_json_key(json + time + "\"}").value().expires, 86'400) << time;
  }
}

TEST(S3Replies, AListingThatIsCutShortIsNone) {
  const std::string page = "<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>";
  EXPECT_TRUE(parse_page(page));
  for (std::size_t size = 0; size < page.size(); ++size)
    EXPECT_FALSE(parse_page(page.substr(0, size))) << size;
  EXPECT_FALSE(parse_page("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"));
}

TEST(S3Location, TakesOnlyKeysThatAllStoresAgreeOn) {
  EXPECT_EQ(parse_location("s3://b/a b/%2F+é/").value().address(), "s3://b/a b/%2F+é");
  for (const char* text :
       {"s3://", "s3:///a", "s3://b//a", "s3://b/../a", "s3://b?x/a", "s3://b/\xff"})
    EXPECT_FALSE(parse_location(text)) << text;
}

}  // namespace
}  // namespace ckpt::s3
