# The installed tree, and its packages. The tree carries the libraries that differ between
# distributions, and finds them and its CRIU relative to itself. The build tree has the same shape.
set(package_files "${CMAKE_CURRENT_LIST_DIR}")
set(helpers "${PROJECT_BINARY_DIR}/libexec/ckpt")

set_target_properties(ckpt PROPERTIES INSTALL_RPATH "$ORIGIN/../lib/ckpt")
install(TARGETS ckpt RUNTIME_DEPENDENCY_SET libraries RUNTIME DESTINATION bin)
install(RUNTIME_DEPENDENCY_SET libraries DESTINATION lib/ckpt
        PRE_INCLUDE_REGEXES "^lib(fmt|hwy|mnl|pugixml|uring|xxhash|zstd)" PRE_EXCLUDE_REGEXES ".*")

add_dependencies(ckpt ckpt_tracker)
install(TARGETS ckpt_tracker LIBRARY DESTINATION lib/ckpt)

file(MAKE_DIRECTORY "${helpers}/bin")
foreach(name cuda-checkpoint criu ckpt-runtime)
  file(CREATE_LINK ../../../bin/ckpt "${helpers}/bin/${name}" SYMBOLIC)
endforeach()
install(DIRECTORY "${helpers}/bin" DESTINATION libexec/ckpt)
if(EXISTS "${CKPT_BUNDLED_CRIU}/criu")
  install(DIRECTORY "${CKPT_BUNDLED_CRIU}/" DESTINATION libexec/ckpt/criu USE_SOURCE_PERMISSIONS)
  file(CREATE_LINK "${CKPT_BUNDLED_CRIU}" "${helpers}/criu" SYMBOLIC)
endif()

install(PROGRAMS kubernetes/kubectl-ckpt.sh DESTINATION libexec/ckpt/bin RENAME kubectl-ckpt)
install(FILES "${package_files}/ckpt.1" DESTINATION share/man/man1)
install(FILES "${package_files}/ckpt.bash" DESTINATION share/bash-completion/completions RENAME ckpt)
install(FILES "${package_files}/ckpt.zsh" DESTINATION share/zsh/vendor-completions RENAME _ckpt)
install(FILES "${package_files}/ckpt-serve.service" "${package_files}/ckpt-arbiter.service"
        DESTINATION lib/systemd/system)
install(DIRECTORY kubernetes/chart DESTINATION share/ckpt/kubernetes)
install(PROGRAMS kubernetes/make-image.sh kubernetes/pack-image.sh kubernetes/node.sh
        DESTINATION share/ckpt/kubernetes)

set(wheel "${PROJECT_BINARY_DIR}/share/ckpt/ckpt-${PROJECT_VERSION}-py3-none-any.whl")
file(GLOB python_files CONFIGURE_DEPENDS python/pyproject.toml python/ckpt/*.py)
add_custom_command(OUTPUT "${wheel}" DEPENDS ${python_files}
                   COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/python/build-wheel.sh" "${PROJECT_BINARY_DIR}/share/ckpt")
add_custom_target(wheel DEPENDS "${wheel}")
add_dependencies(ckpt wheel)
install(FILES "${wheel}" DESTINATION share/ckpt)

# What is for ckpt's own developers names the source, which a package lacks.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md")
file(READ "${PROJECT_SOURCE_DIR}/README.md" readme)
string(REGEX REPLACE "\n## Building ckpt\n.*" "" readme "${readme}")
file(WRITE "${PROJECT_BINARY_DIR}/README.md" "${readme}")
install(FILES "${PROJECT_BINARY_DIR}/README.md" DESTINATION share/doc/ckpt)
install(DIRECTORY "${PROJECT_SOURCE_DIR}/docs" DESTINATION share/doc/ckpt
        PATTERN contributing.md EXCLUDE)

set(licenses share/doc/ckpt/licenses)
set(sources "These libraries come unchanged from their packages. The source is at the address beside each.\n")
foreach(library libasio-dev libcli11-dev libfmt-dev libhwy-dev libmnl-dev libprotozero-dev libpugixml-dev
                liburing-dev libxxhash-dev libzstd-dev nlohmann-json3-dev)
  install(FILES "/usr/share/doc/${library}/copyright" DESTINATION ${licenses} RENAME ${library} OPTIONAL)
  execute_process(COMMAND dpkg-query --show "--showformat=\${source:Package}/\${source:Version}" ${library}
                  OUTPUT_VARIABLE source ERROR_QUIET)
  string(APPEND sources "${library} https://snapshot.debian.org/package/${source}/\n")
endforeach()
string(APPEND sources "\nFor CRIU and its libraries, see libexec/ckpt/criu/licenses.\n")
file(WRITE "${PROJECT_BINARY_DIR}/SOURCES" "${sources}")
install(FILES "${PROJECT_BINARY_DIR}/SOURCES" DESTINATION ${licenses})
# The copyright files refer to these for the licences' texts.
install(DIRECTORY /usr/share/common-licenses DESTINATION ${licenses} OPTIONAL)

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_DIRECTORY "${PROJECT_BINARY_DIR}/packages")
set(CPACK_PACKAGE_FILE_NAME "ckpt-${PROJECT_VERSION}-linux-x86_64")
set(CPACK_PACKAGE_CONTACT "The ckpt developers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Snapshots a running CUDA job, and brings it back")
set(CPACK_PACKAGE_DESCRIPTION "ckpt saves a job to disk or to another node, restores it, and migrates it.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
# It needs at least the C and C++ libraries that it was built with.
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE libc)
string(REGEX MATCH "[0-9.]+" libc "${libc}")
string(REGEX MATCH "^[0-9]+" gcc "${CMAKE_CXX_COMPILER_VERSION}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= ${libc}), libstdc++6 (>= ${gcc}), libssl3")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libcurl4, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "busybox-static, jq")
include(CPack)
