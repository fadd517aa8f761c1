#include "train/checkpoint/state_writer.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fcntl.h>

namespace abreast::engine {

TensorFile::Tensor file_entry(const std::string& name, const Shape& shape, at::ScalarType type) {
  static const std::map<at::ScalarType, std::string> kNames{{at::kBool, "BOOL"},
                                                            {at::kByte, "U8"},
                                                            {at::kChar, "I8"},
                                                            {at::kShort, "I16"},
                                                            {at::kInt, "I32"},
                                                            {at::kLong, "I64"},
                                                            {at::kHalf, "F16"},
                                                            {at::kBFloat16, "BF16"},
                                                            {at::kDouble, "F64"},
                                                            {at::kUInt16, "U16"},
                                                            {at::kUInt32, "U32"},
                                                            {at::kUInt64, "U64"},
                                                            {at::kComplexFloat, "C64"},
                                                            {at::kFloat8_e4m3fn, "F8_E4M3"},
                                                            {at::kFloat8_e5m2, "F8_E5M2"}};
  if (type == at::kFloat) return {name, shape};
  const auto found = kNames.find(type);
  if (found == kNames.end())
    throw bad_input("{} is {}, which safetensors cannot hold", name, c10::toString(type));
  return {name, shape, /*is_bytes=*/true, {found->second, c10::elementSize(type)}};
}

void for_each_piece(const Graph& graph, ParameterId id, int64_t first, std::span<char> bytes,
                    const std::function<void(int64_t, std::span<char>)>& visit) {
  const std::optional<Parameter::Part>& part = graph.parameters[id].part;
  if (!part) {
    visit(first, bytes);
    return;
  }
  const int64_t item = graph.parameters[id].element.bytes;
  const int64_t width = part->columns.size();
  const int64_t whole_width = graph.parameters[part->whole].shape.back();
  while (!bytes.empty()) {
    const int64_t count = std::min(width - first % width, std::ssize(bytes) / item);
    visit(first / width * whole_width + part->columns.begin + first % width,
          bytes.first(count * item));
    bytes = bytes.subspan(count * item);
    first += count;
  }
}

at::Tensor as_tensor(const std::string& bytes) {
  return at::from_blob(const_cast<char*>(bytes.data()), {std::ssize(bytes)}, at::kByte);
}

StateWriter::StateWriter(const ModelPart& model, int descriptor, const Contents& contents,
                         Writers writers)
    : model_(model),
      worker_(model.worker()),
      leader_(writers == Writers::all ? worker_.leader : worker_.id),
      peers_(writers == Writers::all ? model.peers() : worker_.connect({worker_.id})) {
  const bool is_leader = worker_.id == leader_;
  if (is_leader && descriptor >= 0)
    try_to([&] {
      file_ = TensorFile::create(descriptor, contents.name, contents.tensors, contents.notes);
    });
  const std::string path =
      gather_texts(peers_, worker_.device, file_ ? shared_path(descriptor) : "").front();
  if (is_leader || path.empty() || !worker_.are_neighbours(worker_.id, leader_)) return;
  try_to([&] {
    descriptor_ = Descriptor(open(path.c_str(), O_RDWR | O_CLOEXEC));
    if (!descriptor_.is_open())
      throw bad_input("cannot open the file to save to: {}", errno_text());
    file_ = TensorFile::open(descriptor_.get(), contents.name);
  });
}

void StateWriter::try_to(const std::function<void()>& work) {
  try {
    if (problem_.empty()) work();
  } catch (const Error& error) {
    problem_ = error.what();
  }
}

void StateWriter::write(const TensorFile::Tensor& tensor, const std::vector<StateRun>& runs,
                        std::optional<ParameterId> part) {
  constexpr int64_t kChunkBytes = 1 << 18;
  const int64_t item = tensor.element_bytes();
  const auto store = [&](int64_t first, std::span<char> bytes) {
    try_to([&] { file_->write_bytes(tensor, first, {bytes.data(), bytes.size()}); });
  };
  for (const auto& [holder, elements, values] : runs) {
    const int writer = worker_.are_neighbours(holder, leader_) ? holder : leader_;
    if (worker_.id != holder && worker_.id != writer) continue;
    for (int64_t done = 0; done < elements.size(); done += kChunkBytes / item) {
      const int64_t count = std::min(kChunkBytes / item, elements.size() - done);
      const at::Tensor chunk =
          worker_.id == holder
              ? values.narrow(0, done, count).view(at::kByte)
              : at::empty({count * item}, at::TensorOptions(at::kByte).device(worker_.device));
      if (worker_.id != writer) peers_.exchange({{0, chunk.to(worker_.device)}}, {}).wait();
      if (worker_.id != holder)
        peers_.exchange({}, {{rank_in(model_.plan().devices(), holder), chunk}}).wait();
      worker_.heartbeat.tick();
      if (!file_) continue;
      const at::Tensor host = chunk.cpu();
      const std::span bytes(static_cast<char*>(host.data_ptr()), host.nbytes());
      part ? for_each_piece(model_.graph(), *part, elements.begin + done, bytes, store)
           : store(elements.begin + done, bytes);
    }
  }
}

void StateWriter::write_leaders(const TensorFile::Tensor& tensor, const at::Tensor& values) {
  if (worker_.id == leader_)
    write(tensor, {{worker_.id, {0, values.numel()}, values.contiguous().view(-1)}});
}

std::string StateWriter::finish() {
  descriptor_ = Descriptor();  // on a network's file system, closing is what sends the data
  for (const std::string& problem : gather_texts(peers_, worker_.device, problem_)) {
    if (!problem.empty()) return problem;
  }
  return "";
}

}  // namespace abreast::engine
