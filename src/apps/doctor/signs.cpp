#include "apps/doctor/signs.h"

namespace abreast::engine::doctor {

const std::vector<std::pair<Sign, std::string_view>>& signs() {
  static const std::vector<std::pair<Sign, std::string_view>> all{
      {Sign::card,
       R"(Found device (\d+) with properties:.{0,200}?name: (.{1,60}?) (?:major|computeCapability):)"},
      {Sign::card, R"(device:GPU:(\d+) with \d+ MB memory.{0,60}?name: (.{1,60}?), pci bus id)"},
      {Sign::visible, R"(Adding visible gpu devices: (\d(?:,\d{1,2})*))"},
      {Sign::peers, R"(\] (\d{1,2}): ([NY]{2,}))"},
      {Sign::job, R"(Initialize GrpcChannelCache for job (\w+) -> \{.{0,0}([^}]{1,1000})\})"},
      {Sign::ranks, R"(n[rR]anks (\d+) (?:cudaDev|nNodes))"},
      {Sign::strategy,
       R"(Strategy(?:V\d)?(?:\(| with | eagerly)|Distribute Coordinator|CollectiveReduce|Reduce to /|multi_gpu_model\(|_all_reduce|NCCL (?:INFO|WARN|version)|horovodrun -|/horovod/|hvd\.|\]<std(?:out|err)>|GrpcChannelCache)"},
      {Sign::bus, R"((?:pciBusID|pci bus id): ([0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}))"},
      {Sign::rank, R"(\[\d+,(\d+)\]<std(?:out|err)>)"},
      {Sign::rank, R"(GLOBAL_RANK: (\d+), MEMBER)"},
      {Sign::rank, R"(# Rank (\d+) (?:Group|Pid|on))"},
      {Sign::processes, R"(--nproc[_-]per[_-]node=? (\d{1,2}))"},
      {Sign::host, R"(Pid \d+ on ([\w.-]+?) device \d)"},
      {Sign::network_route, "via NET/|nNodes [2-9]|--nnodes=? [2-9]"},
      {Sign::empty_bar, R"(0/\d+ \[00:00<\?, \?it/s)"},
      {Sign::interrupt, "KeyboardInterrupt"},
      {Sign::collective_strategy,
       "MultiWorkerMirroredStrategy|CollectiveAllReduce|CollectiveReduce"},
      {Sign::interface, R"((?:Using interface|: Using) (?:\[0\])?(lo|docker0):)"},
      {Sign::no_connection,
       "Connection (?:timed out|refused)|No route to host|unhandled system error"},
      {Sign::watchdog,
       R"(Rank (\d+)\] Watchdog caught collective operation timeout: WorkNCCL\(((?:SeqNum=\d+, )?OpType=\w+(?:, NumelIn=\d+)?))"},
      {Sign::rendezvous,
       R"(client socket (?:has connected|will attempt to connect)|server socket has (?:started to listen|accepted)|Rendezvous'ing worker group|Waiting in store based barrier|Added key: store_based_barrier_key|nitializing (?:distributed|ddp): GLOBAL_RANK|Initializing TorchBackend in DeepSpeed|distributed init \(rank|still waiting for response from worker|Waiting for the cluster)"},
      {Sign::start,
       R"(Created (?:TensorFlow )?device|Successfully opened dynamic library|Started server with target|Init COMPLETE|NCCL version|NCCL INFO|Epoch 1/|Graph was finalized|# Using devices|All (?:distributed|DDP) processes registered|Completed store-based barrier)"},
      {Sign::progress,
       R"([Ll]oss[:=] ?-?\d|[Ll]oss \d+\.\d|(?:[Ss]tep|[Ii]ter|[Ii]teration):? [1-9]\d*/\d|s/step|\dit/s|\ds/it|\d float (?:sum|none)|samples/s|(?:img|images|examples)/sec|global_step/sec|ETA: \d|Epoch (?:[2-9]|\d\d+)/|samples a second|Avg bus bandwidth|tokens/s|Training (?:completed?|finished)|successfully finished|exits successfully)"},
      {Sign::failure,
       R"(Traceback \(most recent call last\)|Segmentation fault|core dumped|NCCL WARN|terminate called|Check failed)"},
      {Sign::frame, R"(, line \d+, in|Traceback \(most recent call last\)|\.py:\d+ in|\.py in)"},
      {Sign::exception,
       R"(Error:|Exception:|Error \(see above|AssertionError|what\(\):|Check failed:|Non-OK-status:|\(0\) [A-Z][A-Za-z_]+:)"},
      {Sign::ignored_exception, "Exception ignored|--- Logging error ---"},
      {Sign::framework,
       R"(tensorflow/\w+/|(?:INFO|WARNING):tensorflow|\[c10d\]|torch[./]distributed|ProcessGroup(?:NCCL|Gloo)|NCCL INFO|horovodrun|NAME READY STATUS|samples a second|batch [\d,]+ (?:= [\d,]+ on|through))"},
  };
  return all;
}

}  // namespace abreast::engine::doctor
