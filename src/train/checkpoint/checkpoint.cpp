#include "train/checkpoint/checkpoint.h"

#include <fcntl.h>

#include <cmath>

#include "runtime/executor/state_transfer.h"
#include "runtime/worker/broadcast.h"
#include "train/checkpoint/user_optimizer_state.h"

namespace abreast::engine {
namespace {

struct Stored {
  TensorFile::Tensor tensor;
  ParameterId whole = 0;
  std::optional<int> slot;  // of the optimizer; nothing for the parameter itself
  bool is_best = false;
};

std::vector<Stored> stored_tensors(const Graph& graph, const Optimizer& optimizer,
                                   const BestWeights* best) {
  std::vector<Stored> all;
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    const Parameter& parameter = graph.parameters[id];
    if (parameter.part) continue;
    const auto add = [&](const std::string& prefix, std::optional<int> slot) {
      Stored& stored = all.emplace_back(Stored{.whole = id, .slot = slot});
      stored.tensor = {prefix + parameter.name, parameter.shape};
    };
    add("model/", std::nullopt);
    if (best != nullptr) {
      add("best/", std::nullopt);
      all.back().is_best = true;
    }
    if (parameter.role != Parameter::Role::trainable) continue;
    for (int slot = 0; slot < optimizer.spec().slot_count(); ++slot) {
      add(fmt::format("optimizer/{}/", slot), slot);
    }
  }
  return all;
}

// Calls visit(first element in the whole parameter, values) for each piece of `values` that is
// contiguous there. They begin at the element `first` of the parameter `id`, which may be a part.
template <typename Float, typename Visit>
void for_each_piece(const Graph& graph, ParameterId id, int64_t first, std::span<Float> values,
                    const Visit& visit) {
  const std::optional<Parameter::Part>& part = graph.parameters[id].part;
  if (!part) return visit(first, values);
  const int64_t width = part->columns.size();
  const int64_t whole_width = graph.parameters[part->whole].shape.back();
  while (!values.empty()) {
    const int64_t count = std::min(width - first % width, std::ssize(values));
    visit(first / width * whole_width + part->columns.begin + first % width, values.first(count));
    values = values.subspan(count);
    first += count;
  }
}

// Keras numbers its layers anew each time that a process builds a model, so the same model may come
// back under other names. Its tensors then go by their order.
void adopt_names(const TensorFile& file, std::vector<Stored>& all) {
  if (std::ranges::all_of(all, [&](const Stored& stored) { return file.contains(stored.tensor); }))
    return;
  std::vector<TensorFile::Tensor> found = file.tensors();
  std::erase_if(found, [](const TensorFile::Tensor& tensor) { return tensor.is_bytes; });
  const auto is_alike = [](const Stored& ours, const TensorFile::Tensor& theirs) {
    const auto kind = [](const std::string& name) { return name.substr(0, name.find('/')); };
    return ours.tensor.shape == theirs.shape && kind(ours.tensor.name) == kind(theirs.name);
  };
  if (!std::ranges::equal(all, found, is_alike)) return;
  for (size_t i = 0; i < all.size(); ++i) all[i].tensor = found[i];
}

TensorFile::Tensor describe(const std::string& name, const at::Tensor& tensor) {
  static const std::map<at::ScalarType, std::string> kNames{
      {at::kBool, "BOOL"},  {at::kByte, "U8"},         {at::kChar, "I8"},
      {at::kShort, "I16"},  {at::kInt, "I32"},         {at::kLong, "I64"},
      {at::kHalf, "F16"},   {at::kBFloat16, "BF16"},   {at::kFloat, "F32"},
      {at::kDouble, "F64"}, {at::kUInt16, "U16"},      {at::kUInt32, "U32"},
      {at::kUInt64, "U64"}, {at::kComplexFloat, "C64"}};
  const auto type = kNames.find(tensor.scalar_type());
  if (type == kNames.end())
    throw bad_input("{} is {}, which safetensors cannot hold", name, tensor.dtype().name());
  return {name, tensor.sizes().vec(), /*is_bytes=*/true, {type->second, tensor.element_size()}};
}

std::vector<DeviceUsage> gather_usage(const ModelPart& model) {
  const DeviceUsage own = model.usage();
  const Group devices = model.plan().devices();
  const auto rows = model.worker().gather(
      devices,
      {static_cast<double>(own.samples), own.compute_seconds, own.wait_seconds, own.input_seconds});
  std::vector<DeviceUsage> all(model.worker().count);
  for (size_t rank = 0; rank < devices.size(); ++rank) {
    all[devices[rank]] = {.samples = std::llround(rows[rank][0]),
                          .compute_seconds = rows[rank][1],
                          .wait_seconds = rows[rank][2],
                          .input_seconds = rows[rank][3]};
  }
  return all;
}

}  // namespace

void check_finite(const ModelPart& model) {
  const std::vector<Parameter>& parameters = model.graph().parameters;
  const auto is_finite = [&](ParameterId id) {
    // A module's buffer, such as a mask, may be infinite on purpose.
    const at::Tensor& value = model.store().value(id);
    if (!value.defined() || parameters[id].role == Parameter::Role::frozen) return true;
    const auto [least, most] = value.aminmax();  // these take no memory, and pass NaN on
    return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
  };
  ParameterId own = 0;
  while (own < std::ssize(parameters) && is_finite(own)) ++own;
  const Worker& worker = model.worker();
  const auto first = static_cast<size_t>(
      std::ranges::min(worker.gather(worker.active, {static_cast<double>(own)})).front());
  if (first == parameters.size()) return;
  throw Error(Failure::not_finite, "{} is not finite after step {}", parameters[first].name,
              worker.step)
      .with_hint("look for infinity in the data, or train with a lower --learning-rate");
}

Descriptor open_staging_file(const StagingFile& staging_file) {
  Descriptor file(open(staging_file.path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file.is_open()) throw bad_input("cannot open the file to save to: {}", errno_text());
  return file;
}

void load_checkpoint(const SharedFile& file, const ModelPart& model, Optimizer& optimizer,
                     const BestWeights* best) {
  const TensorFile tensors = TensorFile::open(file.descriptor, file.name);
  std::vector<Stored> all = stored_tensors(model.graph(), optimizer, best);
  if (!optimizer.spec().user) adopt_names(tensors, all);
  for (const Stored& stored : all) {
    for (const ParameterId id : model.graph().parts_of(stored.whole)) {
      const StateRun run =
          stored.slot
              ? optimizer.own_run(*stored.slot, id)
              : StateRun{.tensor = stored.is_best ? best->value(id) : model.store().value(id)};
      if (!run.tensor.defined()) continue;
      model.worker().heartbeat.enter(Phase::setting_up, "reading a checkpoint");
      read_parameter(tensors, stored.tensor.name, model.graph(), id, run);
    }
  }
  if (optimizer.spec().user) UserOptimizerState::load(tensors, model, *optimizer.spec().user);
}

void read_parameter(const TensorFile& file, const std::string& name, const Graph& graph,
                    ParameterId id, const StateRun& run) {
  const std::optional<Parameter::Part>& part = graph.parameters[id].part;
  const TensorFile::Tensor stored{name, graph.parameters[part ? part->whole : id].shape};
  fill_from_host(run.tensor, [&](std::span<float> values) {
    for_each_piece(graph, id, run.elements.begin, values,
                   [&](int64_t first, std::span<float> piece) { file.read(stored, first, piece); });
  });
}

void save_model(const ModelPart& part, const std::map<std::string, at::Tensor>& others,
                const TensorFile::Notes& notes, const UserOptimizer* optimizer, int descriptor) {
  const Graph& graph = part.graph();
  const UserOptimizerState own(part, optimizer);
  std::vector<TensorFile::Tensor> tensors = own.tensors();
  for (const auto& [name, tensor] : others) tensors.push_back(describe(name, tensor));
  for (const Parameter& parameter : graph.parameters) {
    if (!parameter.part && !others.contains(parameter.name))
      tensors.push_back({parameter.name, parameter.shape});
  }
  StateGatherer gatherer = part.gatherer();
  std::optional<TensorFile> file;
  if (gatherer.is_receiver()) file = TensorFile::create(descriptor, "the weights", tensors, notes);
  for (ParameterId whole = 0; whole < std::ssize(graph.parameters); ++whole) {
    const Parameter& parameter = graph.parameters[whole];
    if (parameter.part) continue;
    const auto write = [&](int64_t first, std::span<const float> piece) {
      if (!others.contains(parameter.name))
        file->write({parameter.name, parameter.shape}, first, piece);
    };
    gatherer.gather(
        whole, [&](ParameterId id) { return std::vector{part.store().run(id)}; },
        [&](ParameterId id, Range elements, std::span<const float> values) {
          for_each_piece(graph, id, elements.begin, values, write);
        });
  }
  own.gather([&](const TensorFile::Tensor& tensor, int64_t first, std::string_view bytes) {
    file->write_bytes(tensor, first, bytes);
  });
  if (!file) return;
  for (const auto& [name, tensor] : others) {
    const at::Tensor host = tensor.cpu().contiguous();
    file->write_bytes(describe(name, host), 0,
                      {static_cast<const char*>(host.const_data_ptr()), host.nbytes()});
  }
}

Descriptor save_to_supervisor(Worker& worker, const StagingFileRequest& wanted,
                              const SaveWeights& save) {
  worker.heartbeat.enter(Phase::saving);
  Descriptor file;
  if (worker.id == worker.leader) file = open_staging_file(worker.ask_for_staging_file(wanted));
  worker.announce(save(file.get()));
  return file;
}

void spread_file(const Job& job, const Worker& worker, int descriptor) {
  const auto task_of = [&](int id) { return job.attempt.topology.ranks[id].task; };
  const bool is_first = *std::ranges::find(worker.active, task_of(worker.id), task_of) == worker.id;
  broadcast_file(worker, descriptor, is_first ? job.files.weights_copy.descriptor : -1);
}

void save_checkpoint(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                     Position position, const ByteTensors& others) {
  Worker& worker = model.worker();
  const Graph& graph = model.graph();
  worker.heartbeat.enter(Phase::saving);
  check_finite(model);  // the last update comes after the last loss, which cannot vouch for it
  position.optimizer_iterations = optimizer.iterations();
  position.loss_scale = optimizer.loss_scale;
  const std::vector<DeviceUsage> usage = gather_usage(model);

  const std::vector<Stored> all = stored_tensors(graph, optimizer, best);
  const UserOptimizerState own(model, optimizer.spec().user.get());
  StateGatherer gatherer = model.gatherer();
  const StagingFile staging_file =
      gatherer.is_receiver() ? worker.ask_for_staging_file({position, usage}) : StagingFile();
  Saved saved;
  // After a failure the leader still takes what the others send.
  const auto try_to = [&](const auto& write) {
    try {
      if (!staging_file.path.empty() && saved.problem.empty()) write();
    } catch (const Error& error) {
      saved.problem = error.what();
    }
  };
  Descriptor descriptor;
  std::optional<TensorFile> file;
  try_to([&] {
    std::vector<TensorFile::Tensor> tensors(all.size());
    std::ranges::transform(all, tensors.begin(), &Stored::tensor);
    tensors.insert(tensors.end(), own.tensors().begin(), own.tensors().end());
    for (const auto& [name, bytes] : others) tensors.push_back({name, {std::ssize(bytes)}, true});
    descriptor = open_staging_file(staging_file);
    file = TensorFile::create(descriptor.get(), "its tensors", tensors);
    for (const auto& [name, bytes] : others)
      file->write_bytes({name, {std::ssize(bytes)}, true}, 0, bytes);
  });
  for (const Stored& stored : all) {
    const auto runs_of = [&](ParameterId id) {
      return stored.slot ? optimizer.runs(*stored.slot, id)
                         : std::vector{stored.is_best ? best->run(id) : model.store().run(id)};
    };
    const auto write = [&](int64_t first, std::span<const float> piece) {
      try_to([&] { file->write(stored.tensor, first, piece); });
    };
    gatherer.gather(stored.whole, runs_of,
                    [&](ParameterId id, Range elements, std::span<const float> values) {
                      for_each_piece(graph, id, elements.begin, values, write);
                    });
  }
  own.gather([&](const TensorFile::Tensor& tensor, int64_t first, std::string_view bytes) {
    try_to([&] { file->write_bytes(tensor, first, bytes); });
  });
  descriptor = Descriptor();  // on a network's file system, closing is what sends the data
  if (!staging_file.path.empty()) worker.send(saved);
}

}  // namespace abreast::engine
