#include "train/loops/callback_client.h"

#include "runtime/worker/broadcast.h"

namespace abreast::engine {

using Kind = CallbackRequest::Kind;

bool CallbackClient::is_wanted(Kind kind) const {
  const CallbackLevel level = trainer_.job().training.callback_level;
  if (kind == Kind::step) return level == CallbackLevel::each_step;
  return level >= (kind == Kind::stopped ? CallbackLevel::when_stopped : CallbackLevel::each_epoch);
}

Descriptor CallbackClient::download(const CallbackReply& reply) const {
  Descriptor file = temporary_file();
  for (int64_t done = 0; done < reply.file_bytes; worker_.heartbeat.tick()) {
    const CallbackReply piece =
        std::get<CallbackReply>(worker_.ask(CallbackRequest{.kind = Kind::file, .offset = done}));
    write_at(file.get(), done, piece.bytes, "what callbacks have changed, in TMPDIR");
    done += std::ssize(piece.bytes);
  }
  return file;
}

CallbackReply CallbackClient::ask(CallbackRequest request) {
  request.has_weights = request.kind != Kind::step || request.step >= weights_step_;
  if (request.has_weights) {
    if (objects_.gather) objects_.gather();
    save_to_supervisor(worker_, {.is_for_callback = true}, [&](int descriptor) {
      return trainer_.spec().serializer->save_for_callbacks(trainer_.model(), trainer_.optimizer(),
                                                            descriptor);
    });
  }
  if (worker_.id != worker_.leader) return {};
  if (request.has_weights && objects_.save) request.objects = objects_.save();
  if (const SharedFile& file = trainer_.job().files.checkpoint;
      request.kind == Kind::begin && request.step > 0)
    request.callbacks = TensorFile::open(file.descriptor, file.name).read_bytes(kCallbacksTensor);
  return std::get<CallbackReply>(worker_.ask(request));
}

bool CallbackClient::run(CallbackRequest request, const std::function<void()>& before_stopping) {
  if (!is_wanted(request.kind)) return false;
  ModelSerializer& serializer = *trainer_.spec().serializer;
  Optimizer& optimizer = trainer_.optimizer();
  const double rate = request.learning_rate = optimizer.spec().learning_rate;
  const CallbackReply reply = ask(request);
  const std::vector<double> told =
      worker_
          .gather(worker_.active,
                  {reply.stops ? 1.0 : 0.0, reply.learning_rate.value_or(rate),
                   static_cast<double>(reply.weights_step), static_cast<double>(reply.file_bytes),
                   reply.objects.empty() ? 0.0 : 1.0, reply.optimizer.empty() ? 0.0 : 1.0})
          .front();
  const bool stops = told[0] != 0;
  weights_step_ = std::llround(told[2]);
  if (told[1] != rate && optimizer.spec().schedule)
    throw bad_input("a callback cannot change a rate that follows a schedule");

  const Descriptor weights = told[3] > 0 ? download(reply) : Descriptor();
  if (stops && before_stopping) before_stopping();
  LiveState* live = trainer_.live_state();
  if (live != nullptr && told[3] + told[4] + told[5] > 0) live->forget();
  if (told[3] > 0) {
    broadcast_file(worker_, weights.get(), worker_.id == worker_.leader ? -1 : weights.get());
    serializer.load_from_callbacks(trainer_.model(), optimizer, weights.get());
  }
  if (told[4] != 0) objects_.load(broadcast_bytes(worker_, reply.objects));
  if (told[5] != 0)
    serializer.amend_optimizer(optimizer, broadcast_bytes(worker_, reply.optimizer));
  optimizer.set_learning_rate(told[1]);
  // Every replica has their state, so that it outlives the chief's host.
  if (live != nullptr && (request.kind == Kind::begin || request.kind == Kind::epoch))
    live->set_callbacks(broadcast_bytes(worker_, worker_.id == worker_.leader ? own_state() : ""));
  return stops;
}

std::string CallbackClient::own_state() const {
  const CallbackRequest request{.kind = Kind::checkpoint, .step = worker_.step};
  return std::string(
      Mapping(download(std::get<CallbackReply>(worker_.ask(request))).get()).bytes());
}

ByteTensors CallbackClient::state() const {
  ByteTensors state;
  if (objects_.gather) objects_.gather();
  if (worker_.id != worker_.leader) return state;
  if (objects_.save) state[kObjectsTensor] = objects_.save();
  if (is_wanted(Kind::checkpoint)) state[kCallbacksTensor] = own_state();
  return state;
}

}  // namespace abreast::engine
