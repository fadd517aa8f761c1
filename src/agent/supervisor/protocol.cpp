#include "agent/supervisor/protocol.h"

#include "core/job/serialization.h"

namespace abreast::engine {

ABREAST_SERIALIZE(Chunk, offset, bytes)
ABREAST_SERIALIZE(CommCall, kind, peer, group, number, bytes)
ABREAST_SERIALIZE(WorkerDied, worker, wait_status, for_memory)
ABREAST_SERIALIZE(PhaseInfo, step, phase, call, subject)
ABREAST_SERIALIZE(JobResult, failure, signal, message, hint)
ABREAST_SERIALIZE(Halt, mode, culprits)
ABREAST_SERIALIZE(Halted, unkillable)
ABREAST_SERIALIZE(Leaving, signal)
ABREAST_SERIALIZE(NodeResources, host_name, kernel, sandbox, address, devices, most, is_named,
                  shown_gpus, nccl_settings, has_translating_iommu, has_small_shared_memory,
                  warning)
ABREAST_SERIALIZE(AvailableDevice, device, uuid, memory_limit, has_nccl, physical_core)
ABREAST_SERIALIZE(OpenStagingFile, worker)
ABREAST_SERIALIZE(StatusSampled, worker, status)
ABREAST_SERIALIZE(View, number, members, electorates, saved_steps)
ABREAST_SERIALIZE(View::Electorate, tasks, chief)
ABREAST_SERIALIZE(WorkerStatus, process, is_stopped, is_starved, heartbeats, progress, traffic,
                  step_seconds, backlog, phase_info, collectives)

// These carry what core/job/wire.cpp encodes.
template <typename Archive, typename Inner>
void serialize_inner(Archive& archive, Inner& inner, Inner (*decode)(std::string_view)) {
  std::string bytes = Archive::is_saving::value ? encode(inner) : "";
  archive(bytes);
  if (Archive::is_loading::value) inner = decode(bytes);
}

template <typename Archive>
void serialize(Archive& archive, MessageReceived& said) {
  archive(said.worker);
  serialize_inner(archive, said.message, decode_worker_message);
}

template <typename Archive>
void serialize(Archive& archive, Start& start) {
  archive(start.environment);
  serialize_inner(archive, start.job, decode_job);
  serialize_inner(archive, start.manifest, decode_manifest);
}

template <typename Archive>
void serialize(Archive& archive, Tell& tell) {
  archive(tell.worker);
  serialize_inner(archive, tell.order, decode_supervisor_message);
}

template <typename Archive>
void serialize(Archive& archive, Holding& holding) {
  archive(holding.samples, holding.is_live);
  serialize_inner(archive, holding.manifest, decode_manifest);
}

template <typename Archive>
void serialize(Archive& archive, Backup& backup) {
  serialize_inner(archive, backup.manifest, decode_manifest);
}

std::string encode(const AgentMessage& message) {
  return encoded(message);
}

AgentMessage decode_agent_message(std::string_view bytes) {
  return decoded<AgentMessage>(bytes);
}

}  // namespace abreast::engine
