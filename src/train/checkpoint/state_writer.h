#pragma once

#include "core/checkpoint/safetensors.h"
#include "runtime/executor/model_part.h"

namespace abreast::engine {

// How a file lists a tensor of this type. Throws if it cannot hold that.
TensorFile::Tensor file_entry(const std::string& name, const Shape& shape, at::ScalarType type);

// Calls visit(first element in the whole parameter, bytes) for each piece of `bytes` that is
// contiguous there. They begin at the element `first` of the parameter `id`, which may be a part.
void for_each_piece(const Graph& graph, ParameterId id, int64_t first, std::span<char> bytes,
                    const std::function<void(int64_t, std::span<char>)>& visit);

// Who writes a file: all the workers of the plan, or one replica that has everything.
enum class Writers { all, this_replica };

// Writes one file of tensors from all the workers of a plan, which all make the same calls. Each
// writes what it holds into the leader's file. Those that cannot open that file, as on another
// host, send their part to the leader a little at a time.
class StateWriter {
 public:
  struct Contents {
    std::string name;  // for errors
    std::vector<TensorFile::Tensor> tensors;
    TensorFile::Notes notes;
  };

  // Only the leader's arguments count. With a `descriptor` below 0, nothing is written.
  StateWriter(const ModelPart& model, int descriptor, const Contents& contents,
              Writers writers = Writers::all);

  // The runs are of the parameter `part`, if that is given, and otherwise of the tensor itself.
  void write(const TensorFile::Tensor& tensor, const std::vector<StateRun>& runs,
             std::optional<ParameterId> part = std::nullopt);
  // Only the leader's values are written.
  void write_leaders(const TensorFile::Tensor& tensor, const at::Tensor& values);
  // Waits for all workers, and returns the first problem that any has had. A worker goes on after
  // one, so that the others are not left waiting.
  std::string finish();

 private:
  void try_to(const std::function<void()>& work);

  const ModelPart& model_;
  const Worker& worker_;
  int leader_;
  Communicator& peers_;
  Descriptor descriptor_;
  std::optional<TensorFile> file_;
  std::string problem_;
};

// A flat tensor that borrows these bytes.
at::Tensor as_tensor(const std::string& bytes);

}  // namespace abreast::engine
