# There is a library for each top folder. tools/check_folders.py says which folder may include which.

# The kernels are each compiled for several instruction sets, and chosen at run time. A file does
# that by including itself, so they cannot share a unit.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.cpp)
add_library(abreast_kernels STATIC ${kernels})
target_include_directories(abreast_kernels PUBLIC .)
target_link_libraries(abreast_kernels PUBLIC hwy::hwy)
target_compile_options(abreast_kernels PRIVATE -O3)
# Vectors of SVE have no size, so they cannot form the arrays that the product keeps its sums in.
target_compile_definitions(abreast_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

add_library(abreast_core STATIC)
add_folders(abreast_core
  base core/graph core/report core/hardware core/plan core/data core/checkpoint core/job)
target_include_directories(abreast_core PUBLIC .)
target_include_directories(abreast_core SYSTEM PRIVATE
  ${BOOST_INCLUDE_DIR} ${PROTOZERO_INCLUDE_DIR} ${UTF8_INCLUDE_DIR})
target_link_libraries(abreast_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE  cereal::cereal PkgConfig::libxxhash PkgConfig::libzip ZLIB::ZLIB)
target_compile_definitions(abreast_core PUBLIC ABREAST_VERSION="${PROJECT_VERSION}")
target_precompile_headers(abreast_core PRIVATE
  <algorithm> <chrono> <filesystem> <functional> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)
optimize_files(core/data/array.cpp core/data/csv.cpp core/plan/cost_table.cpp)

# The supervisor needs no LibTorch, so it starts at once, and no fault in a GPU's driver can reach it.
add_library(abreast_agent STATIC)
add_folders(abreast_agent agent/health agent/cluster agent/network agent/supervisor agent/run
  agent/ranks)
target_link_libraries(abreast_agent PUBLIC abreast_core PRIVATE cereal::cereal OpenSSL::SSL)
target_precompile_headers(abreast_agent REUSE_FROM abreast_core)

add_library(abreast_runtime STATIC)
add_folders(abreast_runtime
  runtime/memory runtime/device runtime/comm runtime/sharding runtime/sharding/rules runtime/worker
  runtime/executor runtime/profiler)
target_include_directories(abreast_runtime SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(abreast_runtime PUBLIC abreast_core abreast_kernels abreast::torch)
target_precompile_headers(abreast_runtime PRIVATE
  <filesystem> <future> <ATen/core/Tensor.h> <fmt/format.h> <fmt/ranges.h>)
optimize_files(runtime/comm/shared_memory.cpp runtime/sharding/local_call.cpp
  runtime/sharding/sharded_tensor.cpp)
if(TARGET abreast::torch_cuda)
  target_sources(abreast_runtime PRIVATE runtime/comm/nccl.cpp runtime/device/cuda.cpp)
  target_link_libraries(abreast_runtime PUBLIC abreast::torch_cuda)
else()
  target_sources(abreast_runtime PRIVATE runtime/comm/nccl_absent.cpp runtime/device/cuda_absent.cpp)
endif()

add_library(abreast_train STATIC)
add_folders(abreast_train train/optim train/layers train/loss train/modules train/model train/data
  train/checkpoint train/trainer train/loops)
target_include_directories(abreast_train PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(abreast_train PUBLIC abreast_runtime PRIVATE PkgConfig::re2)
target_precompile_headers(abreast_train REUSE_FROM abreast_runtime)

add_library(abreast_frontends STATIC)
add_folders(abreast_frontends frontends/common frontends/keras frontends/torch)
target_link_libraries(abreast_frontends PUBLIC abreast_train PRIVATE HDF5::HDF5)
target_precompile_headers(abreast_frontends REUSE_FROM abreast_runtime)

add_library(abreast_doctor STATIC)
add_folders(abreast_doctor apps/doctor)
embed_text(abreast_doctor apps/doctor/schema.txt)
file(GLOB doctor_rules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} apps/doctor/rules/*.txt)
foreach(file IN LISTS doctor_rules)
  embed_text(abreast_doctor ${file})
endforeach()
target_link_libraries(abreast_doctor
  PUBLIC abreast_agent PRIVATE PkgConfig::re2 ${YAML_CPP_LIBRARIES} ${CMAKE_DL_LIBS})
optimize_files(apps/doctor/pasted_text.cpp apps/doctor/squeezed_text.cpp)

add_library(abreast_cli STATIC)
add_folders(abreast_cli apps/cli)
embed_text(abreast_cli apps/cli/completion.sh)
embed_text(abreast_cli agent/ranks/sitecustomize.py)
target_link_libraries(abreast_cli PUBLIC abreast_agent PRIVATE CLI11::CLI11)
target_compile_options(abreast_cli PRIVATE -O0)  # it runs once, and CLI11 is slow to optimise

# Only the command has the doctor.
add_executable(abreast apps/abreast/examine.cpp apps/abreast/main.cpp)
target_link_libraries(abreast PRIVATE abreast_cli abreast_doctor)

add_library(abreast_worker STATIC apps/worker/work.cpp)
target_link_libraries(abreast_worker PUBLIC abreast_frontends)
target_precompile_headers(abreast_worker REUSE_FROM abreast_runtime)
add_executable(abreast-worker apps/worker/main.cpp)
target_link_libraries(abreast-worker PRIVATE abreast_worker)

# The public library.
add_library(abreast_library SHARED)
add_folders(abreast_library frontends/cpp apps/program)
add_library(abreast::abreast ALIAS abreast_library)
set_target_properties(abreast_library PROPERTIES OUTPUT_NAME abreast SOVERSION 0)
target_include_directories(abreast_library PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(abreast_library PUBLIC abreast::torch PRIVATE abreast_frontends abreast_cli)
