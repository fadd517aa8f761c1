// Encodes jobs and messages as bytes.

#include "core/job/messages.h"
#include "core/job/serialization.h"

namespace abreast::engine {

ABREAST_SERIALIZE(ArraySource, name, descriptor, offset, type, shape, column_major, channel)
ABREAST_SERIALIZE(Assignment, id, job_path)
ABREAST_SERIALIZE(AttemptConfig, topology, transport, position, committed, memory_caps,
                  micro_batch_size, checkpoint_path)
ABREAST_SERIALIZE(CallbackReply, stops, learning_rate, report, weights_step, file_bytes, objects,
                  optimizer, bytes)
ABREAST_SERIALIZE(CallbackRequest, kind, step, steps_per_epoch, last_step, learning_rate, scores,
                  has_weights, objects, offset, callbacks)
ABREAST_SERIALIZE(CommittedPlan, stored, uses_all_cores, planned_bytes, has_local_statistics)
ABREAST_SERIALIZE(DataConfig, batch_size, shuffle, validation_split, packs_predictions)
ABREAST_SERIALIZE(DataSource, inputs, labels, weights, samples)
ABREAST_SERIALIZE(Deadlines, timeout, host_grace)
ABREAST_SERIALIZE(DeviceConfig, named, shares, even_shares, memory_limits, placement, micro_batches,
                  batch_norm, transport, plan, profile, all_cores)
ABREAST_SERIALIZE(DeviceRecord, id, name, host, memory_limit_bytes, predicted_memory_bytes, usage,
                  timeline)
ABREAST_SERIALIZE(DeviceUsage, samples, layers, weight_bytes, peak_memory_bytes,
                  peak_resident_bytes, compute_seconds, wait_seconds, input_seconds)
ABREAST_SERIALIZE(Division, steps, divided_flops, undivided)
ABREAST_SERIALIZE(DumpStacks, only_if_deadlocked)
ABREAST_SERIALIZE(ElementType, kind, size, big_endian)
ABREAST_SERIALIZE(Entry, key, value)
ABREAST_SERIALIZE(EntryWanted, key)
ABREAST_SERIALIZE(EpochEnded, record, title, seconds)
ABREAST_SERIALIZE(EpochRecord, epoch, scores)
ABREAST_SERIALIZE(Event, kind, device, step, message)
ABREAST_SERIALIZE(Failed, failure, message, hint, step, caused_by_peer, is_common, other_end,
                  planned_bytes)
ABREAST_SERIALIZE(Files, model, pretrained, data, validation, classes, notes, checkpoint,
                  predictions, weights_copy)
ABREAST_SERIALIZE(Gpu, pci_address, uuid, capability)
ABREAST_SERIALIZE(GpuSurvey, gpus, problem)
ABREAST_SERIALIZE(HostAddress, name, address)
ABREAST_SERIALIZE(Job, task, model, data, training, devices, recovery, given, has_user_code,
                  backends, files, attempt, store_request)
ABREAST_SERIALIZE(LinkRecord, from, to, latency_seconds, bytes_per_second)
ABREAST_SERIALIZE(LinksPassed, all_reduce_bytes_per_second)
ABREAST_SERIALIZE(LinkTimed, peer, bytes, seconds)
ABREAST_SERIALIZE(LossScale, factor, good_steps)
ABREAST_SERIALIZE(Manifest, run, details, stream, began, position, micro_batch_size, history,
                  epoch_seconds, state_checksum)
ABREAST_SERIALIZE(ModelConfig, optimizer, learning_rate, schedule, clipping, larc,
                  shows_gradient_norm, losses, loss_weights, metrics, class_weights, frozen,
                  undecayed, precision, has_half_gradients, returns_states, save_format)
ABREAST_SERIALIZE(ModelFile, name, config, weights, version)
ABREAST_SERIALIZE(Monitoring, score, min_delta, stop_patience, plateau_patience, plateau_factor,
                  least_rate, keeps_best)
ABREAST_SERIALIZE(MonitorState, best, plateau, rate_factor)
ABREAST_SERIALIZE(MonitorState::Record, score, step, waited)
ABREAST_SERIALIZE(Paused, mark)
ABREAST_SERIALIZE(PlaceRule, layers, device)
ABREAST_SERIALIZE(Stealing, rows, nodes, is_on)
ABREAST_SERIALIZE(Plan, batch_size, micro_batch_size, stages, eager, shard_optimizer, batch_norm,
                  bucket_bytes, overlap, pooling, defers_weight_gradients, stealing)
ABREAST_SERIALIZE(PlanReport, committed, summary, devices, events, plan_json, profile_json,
                  explanation_text, explanation_json, classes_json, predictions,
                  predicted_samples_per_second, profile_seconds, links, layout, redundancy,
                  state_bytes, has_handicapped_device)
ABREAST_SERIALIZE(Pooling, residences, groups, fractions, piece_bytes, window_bytes, state_copies,
                  recomputed_blocks)
ABREAST_SERIALIZE(Position, steps, optimizer_iterations, epoch_totals, epoch_seconds, monitor,
                  loss_scale)
ABREAST_SERIALIZE(Progress, title, step, steps, samples_per_second, seconds, scores)
ABREAST_SERIALIZE(ProgressUpdate, steps, samples_per_second, progress)
ABREAST_SERIALIZE(Range, begin, end)
ABREAST_SERIALIZE(RankInfo, task, host, device, memory_limit, key)
ABREAST_SERIALIZE(RecoveryConfig, overwrite, checkpoint_interval, checkpoint_steps, deadlines,
                  max_restarts, min_hosts, forget_links)
ABREAST_SERIALIZE(Replica, device, share, most)
ABREAST_SERIALIZE(Requests, checkpoint, stop)
ABREAST_SERIALIZE(Rewrites, kept_apart, splits, traced)
ABREAST_SERIALIZE(RunDetails, code, optional, tuning, length)
ABREAST_SERIALIZE(RunLayout, stages, is_pinned, fits_one_device, single_samples_per_second,
                  paying_batch_size)
ABREAST_SERIALIZE(Saved, problem, config)
ABREAST_SERIALIZE(SeriesSource, key, name, parts, is_flat, may_name_classes, texts,
                  has_ordered_texts, first_text)
ABREAST_SERIALIZE(SharedFile, name, descriptor)
ABREAST_SERIALIZE(Span, activity, name, step, begin, seconds)
ABREAST_SERIALIZE(Stacks, text, is_deadlocked)
ABREAST_SERIALIZE(Stage, nodes, replicas, recompute)
ABREAST_SERIALIZE(StagingFile, path)
ABREAST_SERIALIZE(StagingFileRequest, checkpoint, usage, is_for_callback, is_optional,
                  spent_seconds)
ABREAST_SERIALIZE(StepMark, position, epochs, samples, micro_batch_size, state_bytes)
ABREAST_SERIALIZE(StoredPlan, rewrites, plan, devices)
ABREAST_SERIALIZE(StoreRequest, store, key, value)
ABREAST_SERIALIZE(TextFile, name, text)
ABREAST_SERIALIZE(Topology, hosts, ranks, events)
ABREAST_SERIALIZE(Traced, spans)
ABREAST_SERIALIZE(TrainingConfig, epochs, steps, initial_epoch, seed, validation_epochs,
                  validation_interval, steps_per_epoch, validation_steps, validates_averages,
                  monitoring, callback_level, traces)
ABREAST_SERIALIZE(WholeOperator, name, source, flops, gathered_bytes)

std::string encode(const Job& job) {
  return encoded(job);
}

std::string encode(const Manifest& manifest) {
  return encoded(manifest);
}

std::string encode(const WorkerMessage& message) {
  return encoded(message);
}

std::string encode(const SupervisorMessage& order) {
  return encoded(order);
}

Job decode_job(std::string_view bytes) {
  return decoded<Job>(bytes);
}

Manifest decode_manifest(std::string_view bytes) {
  return decoded<Manifest>(bytes);
}

WorkerMessage decode_worker_message(std::string_view bytes) {
  return decoded<WorkerMessage>(bytes);
}

SupervisorMessage decode_supervisor_message(std::string_view bytes) {
  return decoded<SupervisorMessage>(bytes);
}

}  // namespace abreast::engine
