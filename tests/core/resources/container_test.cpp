#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "core/container/setup.h"

namespace ckpt {
namespace {

ContainerSetup pod_labelled(const std::string& type, const std::string& level) {
  const nlohmann::json spec = {
      {"ociVersion", "1.1.0"},
      {"process", {{"selinuxLabel", "system_u:system_r:" + type + ":" + level}}},
      {"linux", {{"mountLabel", "system_u:object_r:container_file_t:" + level}}}};
  return {.root = "/", .spec = ContainerSpec::parse(spec.dump()), .demands_same_terms = true};
}

TEST(ContainerLabels, ACopyHasItsOwnCategoriesButMustHaveTheSameType) {
  const ContainerInfo original{.terms = pod_labelled("container_t", "s0:c1,c2").spec.value().terms};
  const auto is_taken_by = [&](const ContainerSetup& copy) {
    Blockers blockers;
    check_container_setup(original, copy, blockers);
    return blockers.empty();
  };
  const ContainerSetup copy = pod_labelled("container_t", "s0:c7,c9");
  EXPECT_TRUE(is_taken_by(copy));
  EXPECT_THAT(
      copy.options_for_criu(),
      testing::ElementsAre("--lsm-profile=selinux:system_u:system_r:container_t:s0:c7,c9",
                           "--lsm-mount-context=system_u:object_r:container_file_t:s0:c7,c9"));
  EXPECT_FALSE(is_taken_by(pod_labelled("spc_t", "s0:c1,c2")));
  EXPECT_FALSE(is_taken_by(pod_labelled("container_t", "s1:c1,c2")));
}

}  // namespace
}  // namespace ckpt
