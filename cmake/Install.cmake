# The programs, and the C++ package. python/CMakeLists.txt has what goes into a wheel.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# CMake leaves out of the search path whatever is inside the source tree, as .venv is.
set_property(TARGET abreast-worker abreast_library APPEND PROPERTY INSTALL_RPATH "${torch_root}/lib")
install(TARGETS abreast abreast-worker abreast_library)
install(DIRECTORY include/abreast TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/abreast)
configure_package_config_file(cmake/abreast-config.cmake.in abreast-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(abreast-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/abreast-config.cmake
              ${PROJECT_BINARY_DIR}/abreast-config-version.cmake DESTINATION ${package_folder})
