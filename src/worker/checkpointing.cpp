#include "worker/checkpointing.h"

#include <fcntl.h>

#include <cmath>

#include <ATen/ops/from_blob.h>
#include "model/state_transfer.h"
#include "worker/own_state.h"

namespace abreast {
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
    for (int slot = 0; slot < optimizer.spec().rule->slot_count(); ++slot) {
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

// The last update comes after the last loss, so the loss cannot vouch for it.
void check_finite(const Graph& graph, const ParameterStore& store, int64_t step) {
  for (ParameterId id = 0; id < std::ssize(graph.parameters); ++id) {
    // A module's buffer, such as a mask, may be infinite on purpose.
    const bool is_constant = graph.parameters[id].role == Parameter::Role::frozen;
    if (!store.value(id).defined() || is_constant) continue;
    const auto [least, most] = store.value(id).aminmax();  // these take no memory, and pass NaN on
    if (std::isfinite(least.item<double>()) && std::isfinite(most.item<double>())) continue;
    throw Error(Failure::not_finite, "{} is not finite after step {}", graph.parameters[id].name,
                step)
        .with_hint("look for infinity in the data, or train with a lower --learning-rate");
  }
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

Descriptor open_draft(const Draft& draft) {
  Descriptor file(open(draft.path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file.is_open()) throw bad_input("cannot open the file to save to: {}", errno_text());
  return file;
}

void load_checkpoint(const SharedFile& file, const ModelPart& model, Optimizer& optimizer,
                     const BestWeights* best) {
  const TensorFile tensors = TensorFile::open(file.descriptor, file.name);
  for (const Stored& stored : stored_tensors(model.graph(), optimizer, best)) {
    for (const ParameterId id : model.graph().parts_of(stored.whole)) {
      const StateRun run =
          stored.slot
              ? optimizer.own_run(*stored.slot, id)
              : StateRun{.tensor = stored.is_best ? best->value(id) : model.store().value(id)};
      if (!run.tensor.defined()) continue;
      model.worker().journal.enter(Phase::setting_up, "reading a checkpoint");
      read_parameter(tensors, stored.tensor.name, model.graph(), id, run);
    }
  }
  if (optimizer.spec().own) OwnState::load(tensors, model, *optimizer.spec().own);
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

void save_parameters(const ModelPart& model, const TensorFile::Notes& notes, int descriptor) {
  const Graph& graph = model.graph();
  std::vector<TensorFile::Tensor> tensors;
  for (const Parameter& parameter : graph.parameters) {
    if (!parameter.part) tensors.push_back({parameter.name, parameter.shape});
  }
  StateGatherer gatherer = model.gatherer();
  std::optional<TensorFile> file;
  if (gatherer.is_receiver()) file = TensorFile::create(descriptor, "the weights", tensors, notes);
  for (ParameterId whole = 0; whole < std::ssize(tensors);
       ++whole) {  // parts come after all of these
    const auto write = [&](int64_t first, std::span<const float> piece) {
      file->write(tensors[whole], first, piece);
    };
    gatherer.gather(
        whole, [&](ParameterId id) { return std::vector{model.store().run(id)}; },
        [&](ParameterId id, Range elements, std::span<const float> values) {
          for_each_piece(graph, id, elements.begin, values, write);
        });
  }
}

Descriptor hand_over(Worker& worker, const DraftWanted& wanted, const SaveWeights& save) {
  worker.journal.enter(Phase::saving);
  Descriptor file;
  if (worker.id == worker.lead) file = open_draft(worker.ask_for_draft(wanted));
  worker.announce(save(file.get()));
  return file;
}

void spread_file(const Job& job, const Worker& worker, int descriptor) {
  const bool is_lead = worker.id == worker.lead;
  const auto size = static_cast<int64_t>(
      worker.gather(worker.team, {is_lead ? static_cast<double>(file_size(descriptor)) : 0})[0][0]);
  const auto task_of = [&](int id) { return job.roster.posts[id].task; };
  const SharedFile& copy = job.files.weights_copy;
  const bool writes = copy.descriptor >= 0 &&
                      *std::ranges::find(worker.team, task_of(worker.id), task_of) == worker.id;
  std::string bytes(1 << 18, '\0');
  for (int64_t done = 0; done < size; done += std::ssize(bytes)) {
    bytes.resize(std::min(std::ssize(bytes), size - done));
    if (is_lead) read_at(descriptor, done, bytes, "the weights");
    const at::Tensor host = at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
    const at::Tensor chunk = host.to(worker.device);
    worker.connect(worker.team).broadcast(chunk, 0).wait();
    host.copy_(chunk);
    if (writes) write_at(copy.descriptor, done, bytes, copy.name);
  }
}

void save_checkpoint(const ModelPart& model, const Optimizer& optimizer, const BestWeights* best,
                     Position position) {
  Worker& worker = model.worker();
  const Graph& graph = model.graph();
  worker.journal.enter(Phase::saving);
  check_finite(graph, model.store(), position.steps);
  position.optimizer_iterations = optimizer.iterations();
  position.loss_scale = optimizer.loss_scale;
  // Coming after the check, this also keeps the lead from saving what another has refused.
  const std::vector<DeviceUsage> usage = gather_usage(model);

  const std::vector<Stored> all = stored_tensors(graph, optimizer, best);
  const OwnState own(model, optimizer.spec().own.get());
  StateGatherer gatherer = model.gatherer();
  const Draft draft = gatherer.is_receiver() ? worker.ask_for_draft({position, usage}) : Draft();
  Saved saved;
  // After a failure the lead still takes what the others send.
  const auto try_to = [&](const auto& write) {
    try {
      if (!draft.path.empty() && saved.problem.empty()) write();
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
    descriptor = open_draft(draft);
    file = TensorFile::create(descriptor.get(), "its tensors", tensors);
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
  if (!draft.path.empty()) worker.send(saved);
}

}  // namespace abreast
