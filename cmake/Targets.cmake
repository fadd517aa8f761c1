# add_folders(TARGET FOLDER...) adds the .cpp files of each folder to a target, as a unity build.
# Most of a file's compile time goes in its headers, which the files of a unit read only once. So two
# files of one folder must not define the same name, even in an anonymous namespace.
function(add_folders target)
  set(most_files 10)  # in a unit, so that an edit to one of them is still quick to compile
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  foreach(folder IN LISTS ARGN)
    file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
    # A main() belongs to a program, and whether LibTorch has CUDA decides among the others.
    list(FILTER sources EXCLUDE REGEX "/(main|cuda|nccl)(_absent)?\\.cpp$")
    target_sources(${target} PRIVATE ${sources})
    list(LENGTH sources count)
    set(index 0)
    foreach(file IN LISTS sources)
      math(EXPR unit "${index} * ((${count} + ${most_files} - 1) / ${most_files}) / ${count}")
      math(EXPR index "${index} + 1")
      string(MAKE_C_IDENTIFIER ${folder}_${unit} group)
      set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${group})
    endforeach()
  endforeach()
endfunction()

# optimize_files(FILE...) is for inner loops, which are compiled apart and at -O3.
function(optimize_files)
  set_source_files_properties(${ARGN} PROPERTIES
    COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# embed_text(TARGET NAME.ENDING) makes NAME.inc, a string literal for the target to include.
function(embed_text target file)
  file(READ ${file} text)
  cmake_path(REPLACE_EXTENSION file inc OUTPUT_VARIABLE literal)
  file(CONFIGURE OUTPUT ${literal} CONTENT "R\"text(@text@)text\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings, ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_DEPEND=1 CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()
