#include "train/checkpoint/checkpoint.h"

#include <ATen/ops/empty_like.h>
#include <fcntl.h>

#include <cmath>

#include "runtime/executor/elements.h"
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
      stored.tensor = file_entry(prefix + parameter.name, parameter.shape, type_of(parameter));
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

// For each parameter, whether a tensor has its name.
std::vector<double> flags_of(const Graph& graph, const std::map<std::string, at::Tensor>& tensors) {
  std::vector<double> flags;
  flags.reserve(graph.parameters.size());
  for (const Parameter& parameter : graph.parameters)
    flags.push_back(tensors.contains(parameter.name) ? 1 : 0);
  return flags;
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

// Among this worker's own elements. It is the number of parameters if all are finite.
ParameterId first_not_finite(const ModelPart& model) {
  const std::vector<Parameter>& parameters = model.graph().parameters;
  const auto is_finite = [&](ParameterId id) {
    // A module's buffer, such as a mask, may be infinite on purpose.
    const at::Tensor value = model.store().own_run(id).tensor;
    if (!value.defined() || value.numel() == 0 || parameters[id].role == Parameter::Role::frozen)
      return true;
    // These take no memory, and pass NaN on.
    const auto [least, most] = value.view(c10::toRealValueType(value.scalar_type())).aminmax();
    return std::isfinite(least.item<double>()) && std::isfinite(most.item<double>());
  };
  ParameterId id = 0;
  while (id < std::ssize(parameters) && is_finite(id)) ++id;
  return id;
}

struct TrainingState {
  const ModelPart& model;
  const Optimizer& optimizer;
  const BestWeights* best;
  const ByteTensors& others;

  StateRun own_run(const Stored& stored, ParameterId id) const {
    StateRun run = stored.slot ? optimizer.own_run(*stored.slot, id) : model.store().own_run(id);
    if (stored.is_best) run.tensor = best->value(id);
    return run;
  }

  std::vector<StateRun> runs(const Stored& stored, ParameterId id) const {
    if (stored.slot) return optimizer.runs(*stored.slot, id);
    return stored.is_best ? best->runs(id) : model.store().runs(id);
  }

  // Returns the first problem that any of the writers has had.
  std::string write(int descriptor, Writers writers) const {
    const std::vector<Stored> all = stored_tensors(model.graph(), optimizer, best);
    const UserOptimizerState own(model, optimizer.spec().user.get(), writers);
    std::vector<TensorFile::Tensor> tensors(all.size());
    std::ranges::transform(all, tensors.begin(), &Stored::tensor);
    std::ranges::copy(own.tensors(), std::back_inserter(tensors));
    for (const auto& [name, bytes] : others) tensors.push_back({name, {std::ssize(bytes)}, true});

    StateWriter writer(model, descriptor, {"its tensors", tensors}, writers);
    for (const Stored& stored : all) {
      for (const ParameterId id : model.graph().parts_of(stored.whole)) {
        writer.write(stored.tensor,
                     writers == Writers::all ? runs(stored, id) : std::vector{own_run(stored, id)},
                     id);
      }
    }
    own.write(writer);
    for (const auto& [name, bytes] : others)
      writer.write_leaders({name, {std::ssize(bytes)}, true}, as_tensor(bytes));
    return writer.finish();
  }
};

}  // namespace

void check_finite(const ModelPart& model) {
  const std::vector<Parameter>& parameters = model.graph().parameters;
  const ParameterId own = first_not_finite(model);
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
      const StateRun run = TrainingState{model, optimizer, best, {}}.own_run(stored, id);
      if (!run.tensor.defined()) continue;
      model.worker().heartbeat.enter(Phase::setting_up, "reading a checkpoint");
      read_parameter(tensors, stored.tensor.name, model.graph(), id, run);
    }
  }
  if (optimizer.spec().user) UserOptimizerState::load(file, model, *optimizer.spec().user);
}

TensorFile::Tensor file_entry(const Parameter& parameter) {
  return file_entry(parameter.name, parameter.shape, type_of(parameter));
}

void read_parameter(const TensorFile& file, const std::string& name, const Graph& graph,
                    ParameterId id, const StateRun& run) {
  const std::optional<Parameter::Part>& part = graph.parameters[id].part;
  TensorFile::Tensor stored = file_entry(graph.parameters[part ? part->whole : id]);
  stored.name = name;
  const at::Tensor host = run.tensor.is_cpu() ? run.tensor : at::empty_like(run.tensor, at::kCPU);
  for_each_piece(
      graph, id, run.elements.begin, {static_cast<char*>(host.data_ptr()), host.nbytes()},
      [&](int64_t first, std::span<char> piece) { file.read_bytes(stored, first, piece); });
  run.tensor.copy_(host);
}

void save_model(const ModelPart& part, const std::map<std::string, at::Tensor>& others,
                const TensorFile::Notes& notes, const UserOptimizer* optimizer, int descriptor) {
  const Graph& graph = part.graph();
  const UserOptimizerState own(part, optimizer);
  const auto entry_of = [](const std::string& name, const at::Tensor& tensor) {
    return file_entry(name, tensor.sizes().vec(), tensor.scalar_type());
  };
  std::vector<TensorFile::Tensor> tensors = own.tensors();
  for (const auto& [name, tensor] : others) tensors.push_back(entry_of(name, tensor));
  // A worker of a pipeline lists only its own of the others, and the leader's list counts.
  const auto listed = part.worker().gather(part.plan().devices(), flags_of(graph, others)).front();
  std::vector<ParameterId> ids;
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    if (graph.parameters[id].part || listed[id] > 0) continue;
    ids.push_back(id);
    tensors.push_back(file_entry(graph.parameters[id]));
  }
  StateWriter writer(part, descriptor, {"the weights", tensors, notes});
  for (const ParameterId whole : ids) {
    for (const ParameterId id : graph.parts_of(whole))
      writer.write(file_entry(graph.parameters[whole]), part.store().runs(id), id);
  }
  own.write(writer);
  for (const auto& [name, tensor] : others) writer.write_leaders(entry_of(name, tensor), tensor);
  if (const std::string problem = writer.finish(); !problem.empty()) throw bad_input("{}", problem);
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
                     StagingFileRequest wanted, const ByteTensors& others) {
  Worker& worker = model.worker();
  worker.heartbeat.enter(Phase::saving);
  wanted.usage = gather_usage(model);
  const StagingFile staging_file =
      worker.id == worker.leader ? worker.ask_for_staging_file(wanted) : StagingFile();
  Saved saved;
  Descriptor descriptor;
  try {
    if (!staging_file.path.empty()) descriptor = open_staging_file(staging_file);
  } catch (const Error& error) {
    saved.problem = error.what();
  }
  saved.problem +=
      TrainingState{model, optimizer, best, others}.write(descriptor.get(), Writers::all);
  descriptor = Descriptor();  // on a network's file system, closing is what sends the data
  if (!staging_file.path.empty()) worker.send(saved);
}

void save_replica(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                  const ByteTensors& others, int descriptor) {
  if (first_not_finite(model) < std::ssize(model.graph().parameters))
    throw Error(Failure::not_finite, "a weight is not finite");
  const std::string problem =
      TrainingState{model, optimizer, best, others}.write(descriptor, Writers::this_replica);
  if (!problem.empty()) throw bad_input("{}", problem);
}

}  // namespace abreast::engine
