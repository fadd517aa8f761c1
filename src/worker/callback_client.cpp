#include "worker/callback_client.h"

#include "worker/broadcast.h"

namespace abreast {

using Kind = Review::Kind;

bool CallbackClient::is_wanted(Kind kind) const {
  if (kind == Kind::step) return reviews_ == Reviews::each_step;
  return reviews_ >= (kind == Kind::stopped ? Reviews::when_stopped : Reviews::each_epoch);
}

Descriptor CallbackClient::download(const Reply& reply) const {
  Descriptor file = temporary_file();
  for (int64_t done = 0; done < reply.file_bytes; worker_.journal.tick()) {
    const Reply piece = std::get<Reply>(worker_.ask(Review{.kind = Kind::file, .offset = done}));
    write_at(file.get(), done, piece.bytes, "what callbacks have changed, in TMPDIR");
    done += std::ssize(piece.bytes);
  }
  return file;
}

bool CallbackClient::consult(Review review, const std::function<void()>& before_stopping) {
  if (!is_wanted(review.kind)) return false;
  review.has_weights = review.kind != Kind::step || review.step >= weights_step_;
  if (review.has_weights) hand_over(worker_, {.is_for_review = true}, access_.save);
  const double rate = review.learning_rate = optimizer_.spec().learning_rate;
  Reply reply;
  if (worker_.id == worker_.lead) {
    if (review.has_weights && access_.objects.save) review.objects = access_.objects.save();
    reply = std::get<Reply>(worker_.ask(review));
  }
  const std::vector<double> told =
      worker_
          .gather(worker_.team,
                  {reply.stops ? 1.0 : 0.0, reply.learning_rate.value_or(rate),
                   static_cast<double>(reply.weights_step), static_cast<double>(reply.file_bytes),
                   reply.objects.empty() ? 0.0 : 1.0, reply.optimizer.empty() ? 0.0 : 1.0})
          .front();
  const bool stops = told[0] != 0;
  weights_step_ = std::llround(told[2]);
  if (told[1] != rate && optimizer_.spec().schedule)
    throw bad_input("a callback cannot change a rate that follows a schedule");

  const Descriptor weights = told[3] > 0 ? download(reply) : Descriptor();
  if (stops && before_stopping) before_stopping();
  if (weights.is_open()) {
    broadcast_file(worker_, weights.get(), worker_.id == worker_.lead ? -1 : weights.get());
    access_.load(weights.get());
  }
  if (told[4] != 0) access_.objects.load(broadcast_bytes(worker_, reply.objects));
  if (told[5] != 0) access_.amend_optimizer(broadcast_bytes(worker_, reply.optimizer));
  optimizer_.set_learning_rate(told[1]);
  return stops;
}

ByteTensors CallbackClient::state() const {
  ByteTensors state;
  if (worker_.id != worker_.lead) return state;
  if (access_.objects.save) state[kObjectsTensor] = access_.objects.save();
  if (is_wanted(Kind::checkpoint)) {
    const Review review{.kind = Kind::checkpoint, .step = worker_.step};
    state[kCallbacksTensor] = Mapping(download(std::get<Reply>(worker_.ask(review))).get()).bytes();
  }
  return state;
}

}  // namespace abreast
