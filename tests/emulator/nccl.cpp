// NCCL. A call does its work before it returns, unless a planted fault wedges the card.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <functional>

#include "ledger.h"
#include "links.h"
#include "runtime.h"
#include "wire.h"

struct ncclComm {  // NOLINT(readability-identifier-naming)
  std::string name;
  int rank = 0;
  std::vector<emulator::Endpoint> members;

  const emulator::Endpoint& own() const { return members[rank]; }
  int size() const { return static_cast<int>(members.size()); }
};

namespace emulator {
namespace {

struct Call {
  ncclComm_t comm = nullptr;
  std::vector<Transfer> transfers;
  std::function<void(const std::vector<Transfer>&)> finish;
};

thread_local int open_groups = 0;
thread_local std::vector<Call> grouped;
thread_local std::string last_error;

ncclResult_t fail(ncclResult_t result, const std::string& message) {
  last_error = message;
  return result;
}

ncclResult_t misuse(const std::string& message) {
  report_violation(message);
  return fail(ncclInvalidUsage, message);
}

template <typename T>
T combine(ncclRedOp_t op, T a, T b) {
  if (op == ncclMax) return std::max(a, b);
  if (op == ncclMin) return std::min(a, b);
  return static_cast<T>(op == ncclProd ? a * b : a + b);
}

// Reduces `count` elements from the `first` on, over the ranks' bytes.
template <typename T>
void reduce_as(const std::vector<std::string_view>& ranks, size_t first, size_t count,
               ncclRedOp_t op, void* out) {
  auto* totals = static_cast<T*>(out);
  const auto values = [&](size_t rank) { return reinterpret_cast<const T*>(ranks[rank].data()); };
  std::copy_n(values(0) + first, count, totals);
  for (size_t rank = 1; rank < ranks.size(); ++rank) {
    for (size_t i = 0; i < count; ++i) totals[i] = combine(op, totals[i], values(rank)[first + i]);
  }
  const auto divisor = static_cast<T>(static_cast<float>(ranks.size()));
  for (size_t i = 0; op == ncclAvg && i < count; ++i) totals[i] = totals[i] / divisor;
}

struct ElementType {
  const char* name;
  size_t bytes;
  decltype(&reduce_as<float>) reduce;
};

template <typename T>
constexpr ElementType element(const char* name) {
  return {name, sizeof(T), reduce_as<T>};
}

const ElementType& element_type(ncclDataType_t type) {
  static constexpr std::array kTypes{
      element<int8_t>("int8"),           element<uint8_t>("uint8"), element<int32_t>("int32"),
      element<uint32_t>("uint32"),       element<int64_t>("int64"), element<uint64_t>("uint64"),
      element<c10::Half>("float16"),     element<float>("float32"), element<double>("float64"),
      element<c10::BFloat16>("bfloat16")};
  return kTypes.at(type);
}

std::string describe(std::string_view function, size_t count, ncclDataType_t type,
                     ncclComm_t comm) {
  return fmt::format("{} of {} {} in communicator {}", function, count, element_type(type).name,
                     comm->name);
}

std::string bytes_at(const void* address, size_t count, ncclDataType_t type) {
  return {static_cast<const char*>(address), count * element_type(type).bytes};
}

ncclResult_t run(std::vector<Call> calls) {
  if (calls.empty()) return ncclSuccess;
  const Endpoint own = calls.front().comm->own();
  std::vector<Transfer*> transfers;
  for (Call& call : calls) {
    for (Transfer& transfer : call.transfers) {
      const std::string fault = fault_between(own.card, transfer.peer.card);
      if (fault == "crash") raise(SIGSEGV);
      if (fault == "fail") return fail(ncclSystemError, "Call to connect failed : planted");
      if (fault == "hang") wedge(own.card);
      if (fault == "corrupt" && !transfer.sent.empty()) transfer.sent.back() ^= 0x20;
      transfers.push_back(&transfer);
    }
  }
  // As on a real card, the host learns of it only when it next waits.
  if (is_wedged(own.card)) return ncclSuccess;
  try {
    if (!carry_out(own, transfers)) return fail(ncclInvalidUsage, "the ranks' calls differ");
  } catch (const Aborted&) {
    return ncclSuccess;  // as on a real card, where the results are then wrong
  }
  for (const Call& call : calls) call.finish(call.transfers);
  return ncclSuccess;
}

ncclResult_t submit(Call call, std::initializer_list<const void*> buffers, cudaStream_t stream) {
  const int card = call.comm->own().card;
  const auto is_elsewhere = [&](const void* buffer) {
    return buffer != nullptr && card_holding(buffer) != card;
  };
  if (std::ranges::any_of(buffers, is_elsewhere) || card_of(stream) != card)
    return misuse(fmt::format("wrong card: NCCL on card {} was given another's tensor", card));
  count(Counter::collectives);
  enqueue();
  ncclGroupStart();
  grouped.push_back(std::move(call));
  return ncclGroupEnd();
}

// Every rank gets every other's input, and works its own result out of them all.
using Result = std::function<void(const std::vector<std::string_view>& ranks)>;

ncclResult_t collective(const std::string& what, std::string input, const Result& result,
                        std::initializer_list<const void*> buffers, ncclComm_t comm,
                        cudaStream_t stream) {
  Call call{comm};
  for (const Endpoint& peer : comm->members) {
    if (peer != comm->own()) call.transfers.push_back({peer, what, what, input});
  }
  call.finish = [=, input = std::move(input)](const std::vector<Transfer>& transfers) {
    std::vector<std::string_view> ranks;
    ranks.reserve(transfers.size() + 1);
    for (const Transfer& transfer : transfers) ranks.emplace_back(transfer.received);
    ranks.insert(ranks.begin() + comm->rank, input);
    result(ranks);
  };
  return submit(std::move(call), buffers, stream);
}

ncclResult_t reduction(const char* function, const void* in, void* out, size_t total, size_t first,
                       size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                       cudaStream_t stream) {
  const std::string name = fmt::format("{} (op {})", function, static_cast<int>(op));
  const auto result = [=](const auto& ranks) {
    element_type(type).reduce(ranks, first, count, op, out);
  };
  return collective(describe(name, total, type, comm), bytes_at(in, total, type), result, {in, out},
                    comm, stream);
}

// The communicator itself stays, since another thread may still be in a call of it.
ncclResult_t release(ncclComm_t comm) {
  return_memory(comm->own().card, machine().cards[comm->own().card].communicator_bytes);
  return ncclSuccess;
}

}  // namespace
}  // namespace emulator

using namespace emulator;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
EMULATE(ncclCommFinalize, 0)
EMULATE(ncclCommRegister, 0)
EMULATE(ncclCommDeregister, 0)

const char* ncclGetLastError(ncclComm_t) {
  return last_error.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static std::atomic<int> made = 0;
  *id = {};
  std::snprintf(id->internal, sizeof id->internal, "%d.%d", getpid(), made++);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* made, int size, ncclUniqueId id, int rank) try {
  read_nccl_conf();
  resume();
  if (use_card() != cudaSuccess || !take_memory(current_card(), current_model().communicator_bytes))
    return fail(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
  ncclComm comm{id.internal, rank};
  const auto file = [&](int member) { return fmt::format("{}-member-{}", comm.name, member); };
  publish(file(rank), fmt::format("{} {}", getpid(), current_card()));
  for (int member = 0; member < size; ++member) {
    const std::string text = await(file(member));
    const int card = std::stoi(text.substr(text.find(' ')));
    comm.members.push_back({std::stoi(text), card});
    if (member == rank) continue;
    if (card == current_card()) return misuse(fmt::format("Duplicate GPU detected: card {}", card));
    open_channel({getpid(), current_card()}, comm.members.back(), comm.name);
    if (card < current_card()) continue;
    append_line("connections",
                fmt::format("{} {} {} {}", current_card(), card,
                            route_between(current_card(), card), variable("NCCL_SOCKET_IFNAME")));
  }
  *made = new ncclComm(comm);
  return ncclSuccess;
} catch (const Aborted&) {
  return fail(ncclInternalError, "the communicator was aborted");
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  abort_waits();
  return release(comm);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return release(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return *error = ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = comm->size();
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++open_groups;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  return --open_groups == 0 ? run(std::exchange(grouped, {})) : ncclSuccess;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Transfer transfer{comm->members.at(peer), describe("ncclSend", count, type, comm),
                          describe("ncclRecv", count, type, comm), bytes_at(in, count, type)};
  return submit({comm, {transfer}, [](const auto&) {}}, {in}, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  const Transfer transfer{comm->members.at(peer), describe("ncclRecv", count, type, comm),
                          describe("ncclSend", count, type, comm)};
  const auto finish = [=](const std::vector<Transfer>& done) {
    std::ranges::copy(done.front().received, static_cast<char*>(out));
  };
  return submit({comm, {transfer}, finish}, {out}, stream);
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction("ncclAllReduce", in, out, count, 0, count, type, op, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return reduction("ncclReduceScatter", in, out, count * comm->size(), count * comm->rank, count,
                   type, op, comm, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto result = [=](const std::vector<std::string_view>& ranks) {
    auto* next = static_cast<char*>(out);
    for (const std::string_view part : ranks) next = std::ranges::copy(part, next).out;
  };
  return collective(describe("ncclAllGather", count, type, comm), bytes_at(in, count, type), result,
                    {in, out}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  const auto result = [=](const std::vector<std::string_view>& ranks) {
    std::ranges::copy(ranks.at(root), static_cast<char*>(out));
  };
  return collective(describe(fmt::format("ncclBroadcast from {}", root), count, type, comm),
                    comm->rank == root ? bytes_at(in, count, type) : "", result, {in, out}, comm,
                    stream);
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, comm, stream);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
