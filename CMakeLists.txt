cmake_minimum_required(VERSION 3.25)
project(abreast VERSION 0.1.0 LANGUAGES C CXX)

option(ABREAST_TESTS "Build the tests" OFF)
option(ABREAST_PYTHON "Build the Python package" OFF)
option(ABREAST_WARNINGS_AS_ERRORS "Fail on any compiler warning" OFF)
option(ABREAST_REQUIRE_CUDA "Fail if LibTorch was built without CUDA" OFF)
set(ABREAST_SANITIZERS "" CACHE STRING "A list for -fsanitize, such as address,undefined")

set(ABREAST_PREBUILT "" CACHE PATH "A finished build folder, to make a wheel of without compiling")

if(ABREAST_PREBUILT)
  add_custom_target(wheel-contents)
  install(SCRIPT ${ABREAST_PREBUILT}/python/cmake_install.cmake COMPONENT python)
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# The static libraries end up in shared ones too, which show nothing but the public API.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

# The time goes in the kernels and in LibTorch, which are optimised on their own. Higher levels
# would double the build's time for the rest.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(ABREAST_WARNINGS_AS_ERRORS)
  add_compile_options(-Werror)
endif()
if(ABREAST_SANITIZERS)
  add_compile_options(-fsanitize=${ABREAST_SANITIZERS} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${ABREAST_SANITIZERS})
endif()

include(cmake/LibTorch.cmake)
include(cmake/Libraries.cmake)
include(cmake/Targets.cmake)

add_subdirectory(src)
add_subdirectory(recipes)
if(ABREAST_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Install.cmake)

if(ABREAST_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
