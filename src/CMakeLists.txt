# The libraries, by what they cost to load and to compile. Which folder may include which is a
# separate matter: see tools/check_folders.py.

# The kernels, each compiled for several instruction sets and chosen at run time.
add_library(abreast_kernels STATIC
  kernels/attention.cpp
  kernels/channels.cpp
  kernels/dropout.cpp
  kernels/matmul.cpp
  kernels/matrix.cpp
  kernels/optimizers.cpp
  kernels/patches.cpp
  kernels/rnn.cpp
  kernels/rnn_layout.cpp
  kernels/winograd.cpp)
target_include_directories(abreast_kernels PUBLIC .)
target_link_libraries(abreast_kernels PUBLIC hwy::hwy)
target_compile_options(abreast_kernels PRIVATE -O3)
# Vectors of SVE have no size, so they cannot form the arrays that the product keeps its sums in.
target_compile_definitions(abreast_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")

# All that needs no LibTorch. The supervisor is made of this alone, so it starts at once, and no
# fault in a GPU's driver can reach it.
add_library(abreast_core STATIC
  api/assignment.cpp
  api/bulletin.cpp
  api/chronicle.cpp
  api/commands.cpp
  api/identity.cpp
  api/inputs.cpp
  api/keeper.cpp
  api/launch.cpp
  api/option_values.cpp
  api/options.cpp
  api/out_check.cpp
  api/outer_options.cpp
  api/prediction_table.cpp
  api/preparation.cpp
  api/run_files.cpp
  api/run_folder.cpp
  api/task.cpp
  base/atomic_file.cpp
  base/chore.cpp
  base/digest.cpp
  base/error.cpp
  base/facts.cpp
  base/fields.cpp
  base/file.cpp
  base/frames.cpp
  base/json.cpp
  base/settings.cpp
  base/shape.cpp
  base/table.cpp
  base/text.cpp
  base/zip.cpp
  checkpoint/folder.cpp
  checkpoint/manifest.cpp
  checkpoint/safetensors.cpp
  cluster/ancestry.cpp
  cluster/device.cpp
  cluster/endpoint.cpp
  cluster/host.cpp
  cluster/launchers.cpp
  cluster/nccl_settings.cpp
  cluster/network.cpp
  cluster/roster.cpp
  cluster/selection.cpp
  cluster/tf_config.cpp
  cluster/transport.cpp
  comm/gpu_errors.cpp
  data/array.cpp
  data/array_file.cpp
  data/classes.cpp
  data/column_choice.cpp
  data/columns.cpp
  data/csv.cpp
  data/idx.cpp
  data/input_text.cpp
  data/npy.cpp
  data/numeric_header.cpp
  data/order.cpp
  data/sheet.cpp
  data/sheet_layout.cpp
  data/split.cpp
  graph/graph.cpp
  graph/names.cpp
  health/journal.cpp
  health/vitals.cpp
  health/watchdog.cpp
  keras/archive_file.cpp
  keras/config.cpp
  keras/downgrade.cpp
  keras/upgrade.cpp
  model/schedule.cpp
  plan/balancer.cpp
  plan/cost_model.cpp
  plan/cost_table.cpp
  plan/describe.cpp
  plan/explanation.cpp
  plan/explanation_output.cpp
  plan/layouts.cpp
  plan/network.cpp
  plan/placement.cpp
  plan/plan.cpp
  plan/plan_file.cpp
  plan/planner.cpp
  plan/prediction.cpp
  plan/profile.cpp
  plan/profile_file.cpp
  plan/program.cpp
  plan/schedule.cpp
  plan/sketch.cpp
  plan/team.cpp
  report/charts.cpp
  report/console.cpp
  report/files.cpp
  report/page.cpp
  report/reading.cpp
  report/table.cpp
  report/tools.cpp
  report/verdict.cpp
  supervisor/attempt.cpp
  supervisor/crew.cpp
  supervisor/fleet.cpp
  supervisor/follower.cpp
  supervisor/handshake.cpp
  supervisor/joining.cpp
  supervisor/link_memory.cpp
  supervisor/muster.cpp
  supervisor/peer.cpp
  supervisor/process.cpp
  supervisor/protocol.cpp
  supervisor/reception.cpp
  supervisor/recovery.cpp
  supervisor/routing.cpp
  supervisor/signals.cpp
  worker/arena.cpp
  worker/job.cpp
  worker/line.cpp
  worker/monitor.cpp
  worker/ticket.cpp
  worker/wire.cpp)
target_include_directories(abreast_core PUBLIC .)
target_include_directories(abreast_core SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
target_link_libraries(abreast_core
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE cereal::cereal PkgConfig::libsodium PkgConfig::libxxhash PkgConfig::libzip ZLIB::ZLIB)
target_compile_definitions(abreast_core PUBLIC ABREAST_VERSION="${PROJECT_VERSION}")
target_precompile_headers(abreast_core PRIVATE
  <algorithm> <chrono> <filesystem> <functional> <fmt/format.h> <fmt/ranges.h> <nlohmann/json.hpp>)

# How a worker reaches its GPU and its peers. It is apart so that the sanitizers need not build more.
add_library(abreast_comm STATIC
  comm/c10d_communicator.cpp
  comm/communicator.cpp
  comm/connect.cpp
  comm/courier.cpp
  comm/gloo.cpp
  comm/rendezvous.cpp
  comm/replay.cpp
  comm/shared_memory.cpp
  comm/shared_region.cpp
  comm/tiers.cpp)
target_include_directories(abreast_comm SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
target_link_libraries(abreast_comm PUBLIC abreast_core abreast_kernels abreast::torch)
target_precompile_headers(abreast_comm PRIVATE
  <filesystem> <future> <ATen/core/Tensor.h> <fmt/format.h> <fmt/ranges.h>)

# The rest of what a worker runs.
add_library(abreast_engine STATIC
  data/dataset.cpp
  data/loader.cpp
  data/source.cpp
  keras/architecture.cpp
  keras/archive.cpp
  keras/compilation.cpp
  keras/hdf5.cpp
  keras/layouts.cpp
  keras/transfer.cpp
  keras/weights.cpp
  model/channels.cpp
  model/function.cpp
  model/head.cpp
  model/initializers.cpp
  model/layer_builder.cpp
  model/layer_registry.cpp
  model/layers/activation.cpp
  model/layers/attention.cpp
  model/layers/batch_normalization.cpp
  model/layers/convolution.cpp
  model/layers/dense.cpp
  model/layers/embedding.cpp
  model/layers/merge.cpp
  model/layers/noise.cpp
  model/layers/normalization.cpp
  model/layers/operations.cpp
  model/layers/pooling.cpp
  model/layers/recurrence.cpp
  model/layers/recurrent.cpp
  model/layers/reshaping.cpp
  model/layers/rnn_library.cpp
  model/layers/rnn_stack.cpp
  model/layers/window.cpp
  model/layers/wrappers.cpp
  model/losses.cpp
  model/metrics.cpp
  model/objective.cpp
  model/optimizer.cpp
  model/parameter_store.cpp
  model/precision.cpp
  model/products.cpp
  model/rewrite.cpp
  model/sliding.cpp
  model/state_transfer.cpp
  model/threads.cpp
  model/update_rule.cpp
  model/weight_rules.cpp
  worker/activity_clock.cpp
  worker/best_weights.cpp
  worker/broadcast.cpp
  worker/callback_client.cpp
  worker/checkpointing.cpp
  worker/cpu_memory.cpp
  worker/executor.cpp
  worker/feeding.cpp
  worker/fitting.cpp
  worker/keras_origin.cpp
  worker/keras_trial.cpp
  worker/layerwise.cpp
  worker/link_profiler.cpp
  worker/link_test.cpp
  worker/loops.cpp
  worker/mailbox.cpp
  worker/model_job.cpp
  worker/model_part.cpp
  worker/node_profiler.cpp
  worker/offload.cpp
  worker/own_code.cpp
  worker/own_feeding.cpp
  worker/own_origin.cpp
  worker/own_state.cpp
  worker/pace.cpp
  worker/planning.cpp
  worker/predictions.cpp
  worker/profiler.cpp
  worker/rebalancing.cpp
  worker/replica_check.cpp
  worker/stage_run.cpp
  worker/stopwatch.cpp
  worker/tally.cpp
  worker/timeline.cpp
  worker/watched_communicator.cpp
  worker/worker.cpp
  worker/worker_process.cpp)
target_link_libraries(abreast_engine PUBLIC abreast_comm PRIVATE HDF5::HDF5)
target_precompile_headers(abreast_engine REUSE_FROM abreast_comm)
# Loops over samples and gradients, which must be vectorised, and the innermost ones of the CSV reader and the planner.
set_source_files_properties(comm/shared_memory.cpp data/array.cpp data/csv.cpp plan/cost_table.cpp
  PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
set_source_files_properties(data/input_text.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${UTF8_INCLUDE_DIR}")

if(TARGET abreast::torch_cuda)
  target_sources(abreast_comm PRIVATE comm/nccl.cpp worker/cuda.cpp)
  target_link_libraries(abreast_comm PUBLIC abreast::torch_cuda)
else()
  target_sources(abreast_comm PRIVATE comm/nccl_absent.cpp worker/cuda_absent.cpp)
endif()

# Makes NAME.inc of a file NAME.ENDING: a string literal, for the target to include.
function(embed_text target file)
  file(READ ${file} text)
  cmake_path(REPLACE_EXTENSION file inc OUTPUT_VARIABLE literal)
  file(CONFIGURE OUTPUT ${literal} CONTENT "R\"text(@text@)text\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  target_include_directories(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()

add_library(abreast_cli STATIC cli/arguments.cpp cli/perform.cpp cli/run.cpp)
target_link_libraries(abreast_cli PUBLIC abreast_core PRIVATE CLI11::CLI11)
embed_text(abreast_cli cli/completion.sh)

# Only the command has the doctor, and so its libraries.
add_library(abreast_doctor STATIC
  api/diagnosis.cpp
  doctor/fields.cpp
  doctor/files.cpp
  doctor/findings.cpp
  doctor/logs.cpp
  doctor/manifests.cpp
  doctor/nvml.cpp
  doctor/output.cpp
  doctor/pasted_text.cpp
  doctor/pci.cpp
  doctor/rules.cpp
  doctor/scanner.cpp
  doctor/tables.cpp
  doctor/this_host.cpp
  doctor/yaml.cpp)
embed_text(abreast_doctor doctor/schema.txt)
target_link_libraries(abreast_doctor
  PUBLIC abreast_core PRIVATE PkgConfig::re2 ${YAML_CPP_LIBRARIES} ${CMAKE_DL_LIBS})
set_source_files_properties(doctor/pasted_text.cpp PROPERTIES COMPILE_OPTIONS -O3)

add_executable(abreast cli/examine.cpp cli/main.cpp)
target_link_libraries(abreast PRIVATE abreast_cli abreast_doctor)

add_executable(abreast-worker worker/main.cpp)
target_link_libraries(abreast-worker PRIVATE abreast_engine)

# What a worker needs to run a user's own code, in either language.
add_library(abreast_programs STATIC
  modules/attention.cpp
  modules/differentiable.cpp
  modules/fast_layers.cpp
  modules/own_function.cpp
  modules/sharing.cpp
  program/custom_loop.cpp
  program/free_form.cpp
  program/program_worker.cpp)
target_include_directories(abreast_programs PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(abreast_programs PUBLIC abreast_engine abreast_cli)
target_precompile_headers(abreast_programs REUSE_FROM abreast_comm)

# The public library.
add_library(abreast_library SHARED
  program/command.cpp
  program/launching.cpp
  program/model.cpp
  program/sequences.cpp
  program/text_files.cpp
  program/trainer.cpp
  program/weights.cpp)
add_library(abreast::abreast ALIAS abreast_library)
set_target_properties(abreast_library PROPERTIES OUTPUT_NAME abreast SOVERSION 0)
target_include_directories(abreast_library PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(abreast_library PUBLIC abreast::torch PRIVATE abreast_programs)
