#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <abreast/trainer.h>
#include <abreast/weights.h>

#include "apps/cli/perform.h"
#include "apps/program/launching.h"
#include "base/text.h"
#include "frontends/cpp/model_parts.h"
#include "train/data/conform.h"
#include "train/loops/run_job.h"
#include "train/loops/user_loop.h"

namespace abreast {

// The engine has a Trainer, a Batch and a Metric too, so those three are qualified here.
using namespace engine;

namespace {

ProgramWorker& program() {
  return *ProgramWorker::join();
}

Source source_of(const Data& data) {
  if (data.size < 1) throw bad_input("the data has no samples");
  Source source{.samples = {{0, data.size}}, .allows_threads = true};
  if (data.length) {
    source.length_of = [length = data.length](int64_t index, RandomKey random) {
      return length({index, random.bits(index)});
    };
  }
  source.fetch = [fetch = data.fetch, watch = data.watch](const Source::Request& request) {
    std::vector<Data::Sample> samples;
    samples.reserve(request.samples.size());
    for (const int64_t index : request.samples)
      samples.push_back({index, request.random.bits(index)});
    const abreast::Batch fetched = fetch(samples);
    engine::Batch batch{fetched.inputs, {fetched.labels}};
    if (watch) batch.hook = [=](const Tensors& outputs) { watch(samples, outputs); };
    if (size_of(batch) != std::ssize(samples))
      throw bad_input("the data was asked for {}, and gave {}",
                      format_count(std::ssize(samples), "sample"), size_of(batch));
    return batch;
  };
  return source;
}

UserLoop::Loss measuring(LossFunction loss) {
  return [loss = std::move(loss)](const Tensors& outputs, const Tensors& labels) {
    const auto [value, count] = loss(outputs, labels);
    return UserScore{value, count};
  };
}

Trained read_result(const ProgramWorker::Result& result, Model::Parts& parts) {
  Trained trained{result.report, read_weights(result.weights).arrays};
  for (const auto& [id, held] : parts.held) {
    const Parameter& parameter = parts.model.architecture.graph.parameters[id];
    held.tensor.set_data(trained.weights.at(parameter.name));
    held.tensor.requires_grad_(parameter.role == Parameter::Role::trainable);
  }
  return trained;
}

FrontEnd front_end(Model& model, UserTraining training) {
  return user_front_end([&model](const Tensors&) { return model.parts().finished(); },
                        std::move(training));
}

void begin(Task task, std::string_view call) {
  if (program().job().task != task)
    throw bad_input("{} does not go with this command's kind of work", call);
  program().begin_training();
}

// Each worker has some, as records of a sample's index, a size, and that many bytes.
std::vector<std::string> gather_texts(const std::string& records, int64_t count) {
  const at::Tensor mine = at::empty({std::ssize(records)}, at::kByte);
  std::ranges::copy(records, mine.data_ptr<uint8_t>());
  std::vector<std::string> texts(count);
  for (const at::Tensor& theirs : program().gather(mine)) {
    for (std::string_view rest(static_cast<const char*>(theirs.const_data_ptr()), theirs.nbytes());
         !rest.empty();) {
      std::array<int64_t, 2> head{};
      rest.remove_prefix(rest.copy(reinterpret_cast<char*>(head.data()), sizeof head));
      texts.at(head[0]) = rest.substr(0, head[1]);
      rest.remove_prefix(head[1]);
    }
  }
  return texts;
}

}  // namespace

Data::Data(const at::Tensor& inputs, const at::Tensor& labels)
    : size(size_of({{inputs}, {{labels}}})) {
  fetch = [=](const std::vector<Sample>& samples) {
    std::vector<int64_t> indices(samples.size());
    std::ranges::transform(samples, indices.begin(), &Sample::index);
    const at::Tensor rows = at::tensor(indices);
    return abreast::Batch{{inputs.index_select(0, rows)}, {labels.index_select(0, rows)}};
  };
}

abreast::Trainer::Trainer(const Arguments& options) {
  if (ProgramWorker::join() == nullptr)
    supervise_program(own_command(), [&] { return Invocation{.options = read_options(options)}; });
}

abreast::Trainer::Trainer(int argc, char** argv, const Arguments& options) {
  if (ProgramWorker::join() != nullptr) return;
  supervise_program(own_command(), [&] {
    return parse_program_arguments({argv[0], "", options_for_programs()},
                                   std::vector<std::string>(argv + 1, argv + argc),
                                   read_options(options));
  });
}

Trained abreast::Trainer::fit(Model& model, const Data& data, const LossFunction& loss,
                              const std::optional<Data>& validation,
                              const std::vector<abreast::Metric>& metrics) {
  begin(Task::train, "fit()");
  const Graph& graph = model.parts().model.architecture.graph;
  const auto is_sequence = [&](ValueId value) { return graph.sequences.values.contains(value); };
  if (!loss && (!metrics.empty() || std::ranges::any_of(graph.outputs, is_sequence)))
    throw bad_input(
        "metrics that are functions, and outputs that are sequences, need a loss that is a "
        "function");
  UserData user_data{source_of(data)};
  if (validation && program().job().data.validation_split)
    throw bad_input("give data to validate on, or --validation-split, but not both");
  if (validation) user_data.validation = source_of(*validation);
  UserTraining training;
  if (loss)
    training.metrics.push_back({"its own loss", measuring(loss), /*takes_plain_tensors=*/true});
  for (const abreast::Metric& metric : metrics)
    training.metrics.push_back(
        {metric.name, measuring(metric.measure), /*takes_plain_tensors=*/true});
  std::optional<Descriptor> weights =
      run_job(program().job(), program().worker(), front_end(model, training), user_data);
  if (!weights) program().leave();
  return read_result(program().conclude(std::move(*weights)), model.parts());
}

std::vector<std::string> abreast::Trainer::predict(Model& model, const Data& data,
                                                   const Reader& read) {
  begin(Task::predict, "predict()");
  std::string records;
  Data watched = data;
  watched.watch = [&](const std::vector<Data::Sample>& samples, const Tensors& outputs) {
    if (data.watch) data.watch(samples, outputs);
    Tensors all = outputs;
    for (at::Tensor& output : all) output = output.cpu();
    for (int64_t row = 0; row < std::ssize(samples); ++row) {
      Tensors own = all;
      for (at::Tensor& output : own) output = output[row];
      const std::string text = read(samples[row].index, own);
      const std::array<int64_t, 2> head{samples[row].index, std::ssize(text)};
      records.append(reinterpret_cast<const char*>(head.data()), sizeof head).append(text);
      program().worker().heartbeat.tick();
    }
  };
  run_job(program().job(), program().worker(), front_end(model, {}), {source_of(watched)},
          OutputSink::hooks);
  const Worker& worker = program().worker();
  if (!std::ranges::binary_search(worker.active, worker.id)) program().leave();
  worker.lift_memory_limit();
  std::vector<std::string> texts = gather_texts(records, data.size);
  program().dismiss_others();
  return texts;
}

void abreast::Trainer::tell(const std::string& message) {
  const Worker& worker = program().worker();
  worker.send(Event{"note", "", worker.step, message});
}

int abreast::Trainer::rank() const {
  return rank_in(program().worker().active, program().worker().id);
}

int abreast::Trainer::size() const {
  return static_cast<int>(program().worker().active.size());
}

Tensors abreast::Trainer::all_gather(const at::Tensor& tensor) {
  return program().gather(tensor);
}

struct Loop::Parts {
  Model::Parts& model;
  UserLoop::Loss loss;
  std::unique_ptr<UserLoop> loop;

  UserLoop& running() const {
    if (!loop) throw bad_input("the loop has finished");
    return *loop;
  }
};

Loop::Loop(abreast::Trainer& /*trainer*/, Model& model, LossFunction loss,
           const abreast::Batch& example)
    : parts_(new Parts{model.parts(), measuring(std::move(loss))}) {
  UserLoop::Setup setup{[&](const Job& job, const UserMetric& measure) {
    return make_model_spec(job, model.parts().finished(), {{measure}});
  }};
  setup.batch_size = size_of({example.inputs, {example.labels}});
  std::tie(setup.loss, setup.example_labels) = std::tie(parts_->loss, example.labels);
  setup.takes_plain_tensors = true;
  parts_->loop = std::make_unique<UserLoop>(program(), std::move(setup));
}

Loop::~Loop() = default;

std::ranges::iota_view<int64_t, int64_t> Loop::steps(int64_t count) {
  const int64_t taken = program().worker().step;
  check_position(taken, count, "--out");
  parts_->running().begin_epoch(1, taken, count);
  return {taken, count};
}

at::Tensor Loop::step(const abreast::Batch& batch) {
  engine::Batch conformed{batch.inputs, {batch.labels}};
  conform_inputs(conformed.inputs, parts_->running().trainer().model().graph());
  return parts_->loop->step(parts_->loss, conformed, /*may_save=*/true);
}

Tensors Loop::predict(const Tensors& inputs) {
  Tensors conformed = inputs;
  conform_inputs(conformed, parts_->running().trainer().model().graph());
  return parts_->loop->predict(conformed);
}

void Loop::set_learning_rate(double rate) {
  parts_->running().trainer().optimizer().set_learning_rate(rate);
}

Trained Loop::finish() {
  const ProgramWorker::Result result = parts_->running().finish();
  parts_->loop.reset();
  return read_result(result, parts_->model);
}

}  // namespace abreast
