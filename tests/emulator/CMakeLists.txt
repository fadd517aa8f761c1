# docs/emulator.md says what this is. It takes the place of CUDA 13's libraries, and no other's.
find_path(cudnn_include cudnn.h PATHS ${cuda_roots} PATH_SUFFIXES include NO_DEFAULT_PATH NO_CACHE
          REQUIRED)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})

# It is preloaded into every process, so it links to nothing of LibTorch's.
add_library(emulator SHARED
  cublas.cpp cudnn.cpp devices.cpp graphs.cpp ledger.cpp links.cpp machine.cpp memory.cpp nccl.cpp
  nvml.cpp queue.cpp wire.cpp)
set_target_properties(emulator PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)
target_include_directories(emulator SYSTEM PRIVATE ${cuda_includes} ${cudnn_include} ${torch_include})
target_link_libraries(emulator PRIVATE
  cereal::cereal fmt::fmt-header-only nlohmann_json::nlohmann_json ${CMAKE_DL_LIBS})
add_custom_command(TARGET emulator POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1 libnvidia-ml.so.1)

add_library(emulator_operators MODULE operators.cpp recurrent_twins.cpp twins.cpp)
set_target_properties(emulator_operators PROPERTIES OUTPUT_NAME operators)
target_include_directories(emulator_operators SYSTEM PRIVATE ${cudnn_include})
target_link_libraries(emulator_operators PRIVATE emulator abreast::torch abreast::torch_cuda)
