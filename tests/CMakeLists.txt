# The folders here mirror those of src/. There are three tiers: pure logic (core-tests), ranks as
# threads (comm-tests and engine-tests), and real processes with Keras and PyTorch as the reference
# (pytest). Tests of GPUs have the label "emulated" on the emulator's cards, and "gpu" on real ones.

find_package(GTest REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)
find_package(rapidcheck REQUIRED)
include(GoogleTest)

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
include_directories(.)

if(cuda_version EQUAL 13 AND NOT ABREAST_SANITIZERS)
  add_subdirectory(emulator)
else()
  message(STATUS "The emulator needs a LibTorch for CUDA 13, so its tests will be skipped")
endif()

file(GLOB_RECURSE core_tests CONFIGURE_DEPENDS base/*_test.cpp core/*_test.cpp agent/*_test.cpp)
# The arena needs no LibTorch, though the rest of its library does.
add_executable(core-tests ${core_tests}
  runtime/memory/arena_test.cpp ${PROJECT_SOURCE_DIR}/src/runtime/memory/arena.cpp)
target_link_libraries(core-tests PRIVATE abreast_agent GTest::gmock_main rapidcheck)
target_compile_options(core-tests PRIVATE -O0)
target_compile_definitions(core-tests PRIVATE ABREAST_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_precompile_headers(core-tests PRIVATE <filesystem> <fmt/format.h> <gmock/gmock.h>)
gtest_discover_tests(core-tests PROPERTIES TIMEOUT 60)

if(ABREAST_SANITIZERS MATCHES fuzzer)
  add_executable(fuzz-parsers fuzz/parsers.cpp)
  target_link_libraries(fuzz-parsers PRIVATE
    abreast_frontends abreast_cli abreast_doctor OpenMP::OpenMP_CXX -fsanitize=fuzzer)
endif()

add_executable(time-planner support/time_planner.cpp)
target_link_libraries(time-planner PRIVATE abreast_core)

add_executable(comm-tests runtime/comm/communicator_test.cpp)
target_link_libraries(comm-tests PRIVATE abreast_runtime GTest::gmock_main)
target_compile_options(comm-tests PRIVATE -O0)
target_precompile_headers(comm-tests PRIVATE <ATen/core/Tensor.h> <fmt/format.h> <gmock/gmock.h>)

add_executable(engine-tests
  runtime/executor/executor_test.cpp runtime/device/tensor_log_test.cpp train/layers/layers_test.cpp)
target_link_libraries(engine-tests PRIVATE abreast_train GTest::gmock_main)
target_compile_options(engine-tests PRIVATE -O0)
set_source_files_properties(train/layers/layers_test.cpp PROPERTIES
  COMPILE_DEFINITIONS ABREAST_LAYERS_PAGE="${PROJECT_SOURCE_DIR}/docs/layers.md")
target_precompile_headers(engine-tests REUSE_FROM comm-tests)

# Loading LibTorch takes longer than most of these tests, so they share a process.
foreach(name comm engine)
  add_test(NAME ${name} COMMAND ${name}-tests --gtest_filter=-Gpu*)
  set_tests_properties(${name} PROPERTIES TIMEOUT 900)
  add_test(NAME gpu.${name} COMMAND ${name}-tests --gtest_filter=Gpu*)
  set_tests_properties(gpu.${name} PROPERTIES
    LABELS gpu RESOURCE_LOCK gpu SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests" TIMEOUT 900
    ENVIRONMENT NVIDIA_TF32_OVERRIDE=0)
  add_test(NAME emulated.${name}
           COMMAND ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/emulator.py --count 4 --
                   $<TARGET_FILE:${name}-tests> --gtest_filter=Gpu*)
  set_tests_properties(emulated.${name} PROPERTIES
    LABELS emulated ENVIRONMENT ABREAST_BUILD=${PROJECT_BINARY_DIR} SKIP_RETURN_CODE 77 TIMEOUT 900)
endforeach()

add_executable(apply-gradients support/apply_gradients.cpp)
target_link_libraries(apply-gradients PRIVATE abreast_train)

add_executable(own-program support/own_program.cpp)
target_link_libraries(own-program PRIVATE abreast::abreast)
target_compile_options(own-program PRIVATE -O0)

add_executable(time-all-reduce support/time_all_reduce.cpp)
target_link_libraries(time-all-reduce PRIVATE abreast_train GTest::gmock)
target_compile_options(time-all-reduce PRIVATE -O0)
target_precompile_headers(time-all-reduce REUSE_FROM comm-tests)

if(TARGET speech_recipe)
  add_executable(speech-probe support/speech_probe.cpp)
  target_link_libraries(speech-probe PRIVATE speech_recipe)
  target_compile_options(speech-probe PRIVATE -O0)
endif()

add_executable(faulty-worker support/faults.cpp support/faulty_worker.cpp)
target_link_libraries(faulty-worker PRIVATE abreast_worker)
set_target_properties(faulty-worker PROPERTIES
  OUTPUT_NAME abreast-worker RUNTIME_OUTPUT_DIRECTORY faulty)
add_custom_target(faulty-abreast ALL
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:abreast> faulty/abreast)
add_library(unkillable MODULE support/unkillable.cpp)
set_target_properties(unkillable PROPERTIES CXX_VISIBILITY_PRESET default)
add_dependencies(faulty-abreast abreast abreast-worker faulty-worker unkillable)

# conftest.py makes pytest exit with 77 when every test was skipped.
function(add_pytest name)
  add_test(NAME ${name} COMMAND ${Python3_EXECUTABLE} -m pytest -q ${ARGN}
           WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "ABREAST_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python"
    # Without its bytecode, every process would spend seconds compiling PyTorch.
    ENVIRONMENT_MODIFICATION PYTHONDONTWRITEBYTECODE=unset:
    SKIP_RETURN_CODE 77 TIMEOUT 1800)
endfunction()

file(GLOB_RECURSE python_tests CONFIGURE_DEPENDS test_*.py)
foreach(file IN LISTS python_tests)
  cmake_path(GET file STEM name)
  add_pytest(python.${name} ${file} -m "not gpu")
  set_tests_properties(python.${name} PROPERTIES COST 100)
endforeach()
add_pytest(gpu.python -m gpu)
set_tests_properties(gpu.python PROPERTIES LABELS gpu RESOURCE_LOCK gpu)
