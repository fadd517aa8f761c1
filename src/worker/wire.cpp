// Jobs, messages and orders as bytes.

#include "worker/messages.h"
#include "worker/serialization.h"

namespace abreast {

namespace keras {
ABREAST_SERIALIZE(ModelSource, name, config, weights, version)
ABREAST_SERIALIZE(Overrides, optimizer, learning_rate, schedule, run_steps, clipping, larc,
                  shows_gradient_norm, losses, loss_weights, metrics, frozen, undecayed, precision,
                  has_half_gradients)
}  // namespace keras

ABREAST_SERIALIZE(Advanced, steps, samples_per_second, progress)
ABREAST_SERIALIZE(ArraySource, name, descriptor, offset, type, shape, column_major, channel)
ABREAST_SERIALIZE(DataSource, inputs, labels, weights, samples)
ABREAST_SERIALIZE(DeviceRecord, id, name, host, memory_limit_bytes, predicted_memory_bytes, usage,
                  timeline)
ABREAST_SERIALIZE(DeviceUsage, samples, layers, weight_bytes, peak_memory_bytes,
                  peak_resident_bytes, compute_seconds, wait_seconds, input_seconds)
ABREAST_SERIALIZE(Draft, path)
ABREAST_SERIALIZE(DraftWanted, checkpoint, usage, is_for_review)
ABREAST_SERIALIZE(ElementType, kind, size, big_endian)
ABREAST_SERIALIZE(Endpoint, host, port)
ABREAST_SERIALIZE(Entry, key, value)
ABREAST_SERIALIZE(EntryWanted, key)
ABREAST_SERIALIZE(EpochEnded, record, title, seconds)
ABREAST_SERIALIZE(EpochRecord, epoch, scores)
ABREAST_SERIALIZE(Event, kind, device, step, message)
ABREAST_SERIALIZE(Failed, failure, message, hint, step, caused_by_peer, is_common, other_end,
                  planned_bytes)
ABREAST_SERIALIZE(Files, model, donor, data, validation, classes, notes, checkpoint, predictions,
                  weights_copy)
ABREAST_SERIALIZE(Gpu, pci_address, uuid, capability)
ABREAST_SERIALIZE(GpuSurvey, gpus, problem)
ABREAST_SERIALIZE(HostAddress, name, address)
ABREAST_SERIALIZE(Job, task, roster, transport, planning, files, overrides, has_own_code, given,
                  reviews, epochs, steps, validation_split, micro_batches, seed, shuffle, traces,
                  class_weights, monitoring, save_format, packs_predictions,
                  steps_between_validations, steps_between_checkpoints, position, errand)
ABREAST_SERIALIZE(LinkRecord, from, to, latency_seconds, bytes_per_second)
ABREAST_SERIALIZE(LinkTimed, peer, bytes, seconds)
ABREAST_SERIALIZE(LinksPassed, all_reduce_bytes_per_second)
ABREAST_SERIALIZE(Monitoring, score, min_delta, stop_patience, plateau_patience, plateau_factor,
                  least_rate, keeps_best)
ABREAST_SERIALIZE(MonitorState, best, plateau, rate_factor)
ABREAST_SERIALIZE(MonitorState::Record, score, step, waited)
ABREAST_SERIALIZE(PlaceRule, layers, device)
ABREAST_SERIALIZE(Plan, batch_size, micro_batch_size, stages, eager, shard_optimizer, batch_norm,
                  bucket_bytes, overlap)
ABREAST_SERIALIZE(Planned, settled, summary, devices, events, plan_json, profile_json,
                  explanation_text, explanation_json, classes_json, predictions,
                  has_local_statistics, predicted_samples_per_second, profile_seconds, links,
                  layout)
ABREAST_SERIALIZE(Planning, request, rules, memory_limits, memory_caps, all_cores, plan, profile,
                  settled)
ABREAST_SERIALIZE(PlanRequest, batch_size, training, optimizer_slots, can_shard, label_bytes,
                  batch_norm, overlap, micro_batch_size, shares, placement)
ABREAST_SERIALIZE(LossScale, factor, good_steps)
ABREAST_SERIALIZE(Position, steps, optimizer_iterations, epoch_totals, epoch_seconds, monitor,
                  loss_scale)
ABREAST_SERIALIZE(Post, task, host, device, memory_limit, key)
ABREAST_SERIALIZE(Progress, title, step, steps, samples_per_second, seconds, scores)
ABREAST_SERIALIZE(Range, begin, end)
ABREAST_SERIALIZE(Replica, device, share, most)
ABREAST_SERIALIZE(Reply, stops, learning_rate, report, weights_step, file_bytes, objects, optimizer,
                  bytes)
ABREAST_SERIALIZE(Requests, checkpoint, stop)
ABREAST_SERIALIZE(Review, kind, step, steps_per_epoch, last_step, learning_rate, scores,
                  has_weights, objects, offset)
ABREAST_SERIALIZE(Rewrites, kept_apart, splits, traced)
ABREAST_SERIALIZE(Roster, hosts, posts, events)
ABREAST_SERIALIZE(RunLayout, stages, is_pinned, fits_one_device, single_samples_per_second,
                  paying_batch_size)
ABREAST_SERIALIZE(Saved, problem, config)
ABREAST_SERIALIZE(SeriesSource, key, name, parts, is_flat, may_name_classes, texts,
                  has_ordered_texts, first_text)
ABREAST_SERIALIZE(Settled, stored, uses_all_cores, planned_bytes)
ABREAST_SERIALIZE(SharedFile, name, descriptor)
ABREAST_SERIALIZE(Span, activity, name, step, begin, seconds)
ABREAST_SERIALIZE(Stage, nodes, replicas, recompute)
ABREAST_SERIALIZE(StoredPlan, rewrites, plan, devices)
ABREAST_SERIALIZE(StoreErrand, store, key, value)
ABREAST_SERIALIZE(TextFile, name, text)
ABREAST_SERIALIZE(Traced, spans)

std::string encode(const Job& job) {
  return encoded(job);
}

std::string encode(const Message& message) {
  return encoded(message);
}

std::string encode(const Order& order) {
  return encoded(order);
}

Job decode_job(std::string_view bytes) {
  return decoded<Job>(bytes);
}

Message decode_message(std::string_view bytes) {
  return decoded<Message>(bytes);
}

Order decode_order(std::string_view bytes) {
  return decoded<Order>(bytes);
}

}  // namespace abreast
