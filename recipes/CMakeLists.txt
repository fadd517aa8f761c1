# The recipes are complete programs that use only the public API. Each is built if its libraries
# are installed.

pkg_check_modules(speech QUIET IMPORTED_TARGET sndfile soxr)
pkg_check_modules(detect QUIET IMPORTED_TARGET libexif libturbojpeg pugixml stb)

add_library(recipe_common STATIC EXCLUDE_FROM_ALL)
add_folders(recipe_common common)
target_include_directories(recipe_common PUBLIC .)
target_include_directories(recipe_common SYSTEM PUBLIC ${UTF8_INCLUDE_DIR})
target_link_libraries(recipe_common
  PUBLIC abreast::abreast fmt::fmt nlohmann_json::nlohmann_json PRIVATE ZLIB::ZLIB)
target_precompile_headers(recipe_common PRIVATE
  <filesystem> <ATen/core/Tensor.h> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)

# Everything but main() goes into a library, so that tests can link with it.
function(add_recipe name)
  add_library(${name}_recipe STATIC)
  add_folders(${name}_recipe ${name})
  target_link_libraries(${name}_recipe PUBLIC recipe_common PkgConfig::${name})
  target_precompile_headers(${name}_recipe REUSE_FROM recipe_common)
  add_executable(abreast-${name} ${name}/main.cpp)
  target_link_libraries(abreast-${name} PRIVATE ${name}_recipe)
  set_property(GLOBAL APPEND PROPERTY recipes abreast-${name})
endfunction()

if(speech_FOUND)
  add_recipe(speech)
else()
  message(STATUS "No abreast-speech: it needs libsndfile and soxr")
endif()

if(detect_FOUND)
  add_recipe(detect)
  optimize_files(detect/preprocessing.cpp)  # it has a loop over every pixel
else()
  message(STATUS "No abreast-detect: it needs libexif, libjpeg-turbo, pugixml and stb")
endif()
