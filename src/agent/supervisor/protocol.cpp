#include "agent/supervisor/protocol.h"

#include "core/job/serialization.h"

namespace abreast::engine {

ABREAST_SERIALIZE(Chunk, offset, bytes)
ABREAST_SERIALIZE(CommCall, kind, peer, group, number, bytes)
ABREAST_SERIALIZE(WorkerDied, worker, wait_status, for_memory)
ABREAST_SERIALIZE(PhaseInfo, step, phase, call, subject)
ABREAST_SERIALIZE(JobResult, failure, signal, message, hint)
ABREAST_SERIALIZE(Halted, survivors)
ABREAST_SERIALIZE(Leaving, signal)
ABREAST_SERIALIZE(NodeResources, host_name, kernel, sandbox, address, devices, most, is_named,
                  shown_gpus, nccl_settings, has_translating_iommu, has_small_shared_memory,
                  warning)
ABREAST_SERIALIZE(AvailableDevice, device, uuid, memory_limit, has_nccl, physical_core)
ABREAST_SERIALIZE(OpenStagingFile, worker)
ABREAST_SERIALIZE(StatusSampled, worker, status)
ABREAST_SERIALIZE(WorkerStatus, process, is_stopped, heartbeats, progress, step_seconds, backlog,
                  phase_info, collectives)

// These three carry what core/job/wire.cpp encodes.
template <typename Archive, typename Plain, typename Inner>
void with_inner(Archive& archive, Plain& plain, Inner& inner, Inner (*decode)(std::string_view)) {
  std::string bytes = Archive::is_saving::value ? encode(inner) : "";
  archive(plain, bytes);
  if (Archive::is_loading::value) inner = decode(bytes);
}

template <typename Archive>
void serialize(Archive& archive, MessageReceived& said) {
  with_inner(archive, said.worker, said.message, decode_worker_message);
}

template <typename Archive>
void serialize(Archive& archive, Start& start) {
  with_inner(archive, start.environment, start.job, decode_job);
}

template <typename Archive>
void serialize(Archive& archive, Tell& tell) {
  with_inner(archive, tell.worker, tell.order, decode_supervisor_message);
}

std::string encode(const AgentMessage& message) {
  return encoded(message);
}

AgentMessage decode_agent_message(std::string_view bytes) {
  return decoded<AgentMessage>(bytes);
}

}  // namespace abreast::engine
