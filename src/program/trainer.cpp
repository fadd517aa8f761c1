#include <ATen/ops/from_blob.h>
#include <ATen/ops/tensor.h>
#include <abreast/trainer.h>

#include "base/overloaded.h"
#include "base/text.h"
#include "checkpoint/safetensors.h"
#include "cli/perform.h"
#include "modules/sharing.h"
#include "program/custom_loop.h"
#include "program/model_parts.h"
#include "worker/model_job.h"
#include "worker/own_feeding.h"

namespace abreast {
namespace {

ProgramWorker& program() {
  return *ProgramWorker::join();
}

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  const std::string all = read_text("/proc/self/cmdline").value();
  for (size_t begin = 0; begin < all.size(); begin += words.back().size() + 1)
    words.emplace_back(all.c_str() + begin);
  words.front() = std::filesystem::read_symlink("/proc/self/exe");
  return words;
}

Options read_options(const Arguments& arguments) {
  const std::vector<Option> known = options_for_programs();
  Options options;
  for (auto [name, argument] : arguments) {
    std::ranges::replace(name, '_', '-');
    const Overloaded spell{
        [](const Shape& sizes) { return fmt::format("{}", fmt::join(sizes, ",")); },
        [](const auto& value) { return fmt::format("{}", value); }};
    find_option(known, name).set(options, std::visit(spell, argument.value));
  }
  return options;
}

Source source_of(const Data& data) {
  if (data.size < 1) throw bad_input("the data has no samples");
  Source source{.samples = {{0, data.size}}, .allows_threads = true};
  source.fetch = [fetch = data.fetch](const Source::Request& request) {
    std::vector<Data::Sample> samples;
    samples.reserve(request.samples.size());
    for (const int64_t index : request.samples)
      samples.push_back({index, request.random.bits(index)});
    const Batch batch = fetch(samples);
    Portion portion{batch.inputs, {batch.labels}};
    if (size_of(portion) != std::ssize(samples))
      throw bad_input("the data was asked for {}, and gave {}",
                      format_count(std::ssize(samples), "sample"), size_of(portion));
    return portion;
  };
  return source;
}

CustomLoop::Loss measuring(LossFunction loss) {
  return [loss = std::move(loss)](const Tensors& outputs, const Tensors& labels) {
    const SharingScope scope({});
    const auto [value, count] = loss(outputs, labels);
    return count.defined() ? Measured{value, count} : measure_loss(value, outputs.front().size(0));
  };
}

Trained read_result(const ProgramWorker::Result& result, Model::Parts& parts) {
  const Descriptor file = open_input(result.weights);
  const TensorFile tensors = TensorFile::open(file.get(), "the trained weights");
  const auto mapping = std::make_shared<Mapping>(file.get(), Mapping::Access::copy);
  Trained trained{result.report};
  const std::vector<Parameter>& parameters = parts.model.architecture.graph.parameters;
  for (ParameterId id = 0; id < std::ssize(parameters); ++id) {
    const Parameter& parameter = parameters[id];
    char* values = mapping->data() + tensors.offset_of({parameter.name, parameter.shape}, 0);
    const at::Tensor& weight = trained.weights[parameter.name] =
        at::from_blob(values, parameter.shape, [mapping](void*) {});
    if (!parts.held.contains(id)) continue;
    parts.held[id].tensor.set_data(weight);
    parts.held[id].tensor.requires_grad_(parameter.role == Parameter::Role::trainable);
  }
  return trained;
}

}  // namespace

Data::Data(const at::Tensor& inputs, const at::Tensor& labels)
    : size(size_of({{inputs}, {{labels}}})) {
  fetch = [=](const std::vector<Sample>& samples) {
    std::vector<int64_t> indices(samples.size());
    std::ranges::transform(samples, indices.begin(), &Sample::index);
    const at::Tensor rows = at::tensor(indices);
    return Batch{{inputs.index_select(0, rows)}, {labels.index_select(0, rows)}};
  };
}

Trainer::Trainer(const Arguments& options) {
  if (ProgramWorker::join() == nullptr)
    supervise_program(own_command(), [&] { return Invocation{.options = read_options(options)}; });
}

Trainer::Trainer(int argc, char** argv, const Arguments& options) {
  if (ProgramWorker::join() != nullptr) return;
  supervise_program(own_command(), [&] {
    return parse_program_arguments(argv[0], std::vector<std::string>(argv + 1, argv + argc),
                                   read_options(options));
  });
}

Trained Trainer::fit(Model& model, const Data& data, const LossFunction& loss,
                     const std::optional<Data>& validation) {
  program().begin_training();
  OwnCode own{.model = [&](const Portion&) { return model.parts().finished(); }};
  own.data = source_of(data);
  if (validation && program().job().validation_split)
    throw bad_input("give data to validate on, or --validation-split, but not both");
  if (validation) own.validation = source_of(*validation);
  if (loss) own.scores.push_back({"its own loss", measuring(loss)});
  std::optional<Descriptor> weights = run_own_job(program().job(), program().worker(), own);
  if (!weights) program().leave();
  return read_result(program().conclude(std::move(*weights)), model.parts());
}

int Trainer::rank() const {
  return rank_in(program().worker().team, program().worker().id);
}

int Trainer::size() const {
  return static_cast<int>(program().worker().team.size());
}

Tensors Trainer::all_gather(const at::Tensor& tensor) {
  return program().gather(tensor);
}

struct Loop::Parts {
  Model::Parts& model;
  CustomLoop::Loss loss;
  std::unique_ptr<CustomLoop> loop;

  CustomLoop& running() const {
    if (!loop) throw bad_input("the loop has finished");
    return *loop;
  }
};

Loop::Loop(Trainer& /*trainer*/, Model& model, LossFunction loss, const Batch& example)
    : parts_(new Parts{model.parts(), measuring(std::move(loss))}) {
  CustomLoop::Setup setup{.model = model.parts().finished()};
  setup.batch_size = size_of({example.inputs, {example.labels}});
  std::tie(setup.loss, setup.example_labels) = std::tie(parts_->loss, example.labels);
  parts_->loop = std::make_unique<CustomLoop>(program(), std::move(setup));
}

Loop::~Loop() = default;

std::ranges::iota_view<int64_t, int64_t> Loop::steps(int64_t count) {
  const int64_t taken = program().worker().step;
  check_position(taken, count, "--out");
  parts_->running().begin_epoch(1, taken, count);
  return {taken, count};
}

at::Tensor Loop::step(const Batch& batch) {
  Portion portion{batch.inputs, {batch.labels}};
  conform_inputs(portion.inputs, parts_->running().model().graph());
  return parts_->loop->step(parts_->loss, portion, /*may_save=*/true);
}

Tensors Loop::predict(const Tensors& inputs) {
  Tensors conformed = inputs;
  conform_inputs(conformed, parts_->running().model().graph());
  return parts_->loop->predict(conformed);
}

void Loop::set_learning_rate(double rate) {
  parts_->running().set_learning_rate(rate);
}

Trained Loop::finish() {
  const ProgramWorker::Result result = parts_->running().finish();
  parts_->loop.reset();
  return read_result(result, parts_->model);
}

}  // namespace abreast
