# The package is put together in the build folder, so that it can be imported from there: links to
# its sources and to the programs, and the extension.
find_package(Python3 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${CMAKE_CURRENT_BINARY_DIR}/abreast)
file(MAKE_DIRECTORY ${package})

Python3_add_library(_engine MODULE WITH_SOABI)
add_folders(_engine binding)
# It includes PyTorch's own caster for tensors, which the other files replace.
set_source_files_properties(binding/tensors.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(_engine PRIVATE abreast_frontends abreast_cli ${torch_root}/lib/libtorch_python.so)
# Bindings are slow to optimise, and only one file here is hot.
target_compile_options(_engine PRIVATE -O0)
optimize_files(binding/object_log.cpp)
set_target_properties(_engine PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${package})
# PyTorch is loaded by then, and the programs are told where it is.
set_target_properties(_engine PROPERTIES INSTALL_RPATH_USE_LINK_PATH OFF)
add_dependencies(_engine abreast abreast-worker)

set(source_root ${CMAKE_CURRENT_SOURCE_DIR}/abreast)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${source_root}
  abreast/*.py abreast/*.pyi abreast/py.typed)
# The links are made afresh, so that none is left of a module that has moved.
file(GLOB_RECURSE old_links ${package}/*.py)
file(REMOVE ${old_links} ${package}/py.typed)
foreach(name IN LISTS sources)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY ${package}/${folder})
  file(CREATE_LINK ${source_root}/${name} ${package}/${name} SYMBOLIC)
endforeach()
file(CREATE_LINK ${CMAKE_RUNTIME_OUTPUT_DIRECTORY} ${package}/bin SYMBOLIC)

file(STRINGS ${torch_root}/version.py torch_build REGEX "^__version__ = ")
string(REGEX REPLACE "^[^'\"]*['\"]([^'\"]*).*" "\\1" torch_build "${torch_build}")
file(CONFIGURE OUTPUT ${package}/built-for.txt CONTENT "${torch_build}\n")

set(for_wheel COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _engine DESTINATION abreast ${for_wheel})
install(TARGETS abreast abreast-worker DESTINATION abreast/bin ${for_wheel})
get_property(recipes GLOBAL PROPERTY recipes)
if(recipes)
  install(TARGETS ${recipes} DESTINATION abreast/bin ${for_wheel})
  # A wheel has no links, so it has the library under the name that programs ask for.
  install(FILES $<TARGET_FILE:abreast_library> DESTINATION abreast/bin
          RENAME $<TARGET_SONAME_FILE_NAME:abreast_library> ${for_wheel})
endif()
add_custom_target(wheel-contents)
add_dependencies(wheel-contents _engine ${recipes})
install(FILES ${package}/built-for.txt DESTINATION abreast ${for_wheel})
