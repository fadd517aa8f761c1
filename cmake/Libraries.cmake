# Everything but LibTorch. tools/install-packages.sh names the Debian packages.

find_package(cereal REQUIRED)
find_package(CLI11 REQUIRED)
find_package(fmt 9 REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C)
find_package(hwy 1.0 REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)
find_package(Threads REQUIRED)
find_package(yaml-cpp REQUIRED)
find_package(ZLIB REQUIRED)

# Debian's CMake package for libzip insists on tools that come in other packages.
find_package(PkgConfig REQUIRED)
pkg_check_modules(libzip REQUIRED IMPORTED_TARGET libzip)

find_package(OpenSSL 1.1.1 REQUIRED)
pkg_check_modules(libxxhash REQUIRED IMPORTED_TARGET libxxhash)

pkg_check_modules(re2 REQUIRED IMPORTED_TARGET re2)
find_path(BOOST_INCLUDE_DIR boost/crc.hpp REQUIRED)
find_path(PROTOZERO_INCLUDE_DIR protozero/pbf_writer.hpp REQUIRED)
find_path(UTF8_INCLUDE_DIR utf8.h PATH_SUFFIXES utf8cpp REQUIRED)
# Headers only: src/runtime/comm/gloo.cpp says why.
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h REQUIRED)
