# The programs, and the C++ package. python/CMakeLists.txt has what goes into a wheel.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# CMake leaves out of the search path whatever is inside the source tree, as .venv is.
get_property(recipes GLOBAL PROPERTY recipes)
file(RELATIVE_PATH libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
# In a wheel, the library lies beside the recipes.
set_property(TARGET ${recipes} PROPERTY INSTALL_RPATH "$ORIGIN/${libraries}" "$ORIGIN")
set_property(TARGET abreast-worker abreast_library ${recipes}
             APPEND PROPERTY INSTALL_RPATH "${torch_root}/lib")
install(TARGETS abreast abreast-worker abreast_library ${recipes})
install(DIRECTORY include/abreast TYPE INCLUDE)
foreach(program abreast ${recipes})
  install(FILES src/apps/cli/completion.sh RENAME ${program}
          DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/abreast)
configure_package_config_file(cmake/abreast-config.cmake.in abreast-config.cmake
  INSTALL_DESTINATION ${package_folder} PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(abreast-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/abreast-config.cmake
              ${PROJECT_BINARY_DIR}/abreast-config-version.cmake DESTINATION ${package_folder})
