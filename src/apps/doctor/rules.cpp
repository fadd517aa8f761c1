// Each row has a test under its code in tests/python/test_doctor*.py.

#include "apps/doctor/rules.h"

#include <array>

namespace abreast::engine::doctor {
namespace {

using enum Severity;
using enum Certainty;

constexpr std::string_view kPeerToPeer =
    "try NCCL_P2P_DISABLE=1. For a lasting fix, boot with iommu=pt or with the IOMMU off, and turn "
    "ACS off on the PCIe bridges. `abreast doctor` on that host tests each link";
constexpr std::string_view kSharedMemory =
    "give /dev/shm 1 GiB or more: --shm-size in Docker, and in Kubernetes an emptyDir of medium "
    "Memory mounted there";
constexpr std::string_view kLockedMemory =
    "run with `ulimit -l unlimited`; in a container, add --ulimit memlock=-1 or the IPC_LOCK "
    "capability";
constexpr std::string_view kRoutedAddress =
    "advertise the address that routes to the other hosts: set GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME, or correct /etc/hosts. Abreast does so by itself";
constexpr std::string_view kNoSidecar =
    R"(give the pods the annotation and label sidecar.istio.io/inject: "false")";
constexpr std::string_view kOwnGpu =
    "give each process a GPU of its own: call torch.cuda.set_device(LOCAL_RANK) before any other "
    "use of CUDA, and load checkpoints with map_location";
constexpr std::string_view kNothing = "nothing";

const auto kRules = std::to_array<Rule>({
    // Manifests.
    {"misspelled-field", error, certain, "'{0}' is not a field here, and '{1}' was meant: {2}",
     "write '{1}'"},
    {"misplaced-field", error, certain, "'{0}' is not a field here: {2}", "move it to {1}"},
    {"replica-without-gpu", error, certain,
     "{0} trains, but has no GPU while {1} has. Every step waits for the slowest replica",
     "give {0} `resources.limits.nvidia.com/gpu` too, or leave it out"},
    {"container-name", error, certain,
     "the container of {0} is named '{1}', and a {2} sets up only one that is named '{3}'",
     "name it '{3}'"},
    {"gpu-without-limit", error, certain,
     "{0} asks for a GPU under requests alone, which Kubernetes refuses",
     "put nvidia.com/gpu under limits"},
    {"manifest-unreadable", error, certain, "this manifest cannot be read: {0}",
     "give the file itself, with its lines and indentation"},
    {"tf-config-invalid", error, certain, "{0}",
     "every task needs the same cluster, and its own type and index in it"},
    {"one-cpu", warning, guess, "{0} trains on one CPU at most, while {1} has GPUs and more CPUs",
     "give {0} as many CPUs as its peers, or its input will hold them all up"},
    {"several-gpus-one-process", warning, guess,
     "{0} has {1} GPUs, and its command starts one process. That uses one, unless the program "
     "spreads itself",
     "start a process for each GPU, with abreast or torchrun; or ask for one GPU in each replica"},
    {"no-shared-memory", warning, guess,
     "{0} has {1} GPUs and no volume at /dev/shm, where a pod has 64 MB. NCCL and data loaders "
     "need more",
     kSharedMemory},
    {"sidecar", warning, guess,
     "{0} has the sidecar '{1}'. A proxy lets workers connect and then go silent, and any sidecar "
     "can keep a finished pod running",
     kNoSidecar},
    {"restart-policy", warning, certain, "{0} has the restart policy {1}: {2}",
     "use OnFailure, and keep checkpoints on a volume"},
    {"unknown-field", warning, guess,
     "'{0}' is not a field of {1} in the schemas that Abreast knows, so it may be dropped",
     "see `kubectl explain`, in case your cluster is newer"},

    // Logs.
    {"values-corrupted", error, certain,
     "values were corrupted between devices. Peer-to-peer transfers are advertised, but do not "
     "work",
     kPeerToPeer,
     R"(Out of bounds values : [1-9]|came through (?:the link|an all-reduce) corrupted)"},
    {"iommu-fault", error, certain,
     "the IOMMU blocked a device's access to memory, which hangs peer-to-peer transfers",
     kPeerToPeer, R"(IO_PAGE_FAULT|DMAR: \[DMA (?:Read|Write))"},
    {"gpu-fault", error, certain, "a GPU or its driver has failed",
     "see `nvidia-smi -q` and dmesg; the card may need a reset, or the host a reboot",
     R"(NVRM: Xid|has fallen off the bus|uncorrectable ECC error)"},
    {"driver-mismatch", error, certain,
     "the driver does not match its library, or is too old for this CUDA",
     "reboot after updating a driver; or install a build for an older CUDA",
     R"(Driver/library version mismatch|CUDA driver version is insufficient|NVIDIA driver on your system is too old)"},
    {"no-kernel-image", error, certain, "this build has no code for the card",
     "install a build for its compute capability; GTX 10-series cards and the V100 need one for "
     "CUDA 12.6 or older",
     R"(no kernel image is available|is not compatible with the current PyTorch installation)"},
    {"shared-memory-full", error, certain, "/dev/shm is too small", kSharedMemory,
     R"(posix_fallocate failed|failed to extend /dev/shm|Error while creating shared memory segment|insufficient shared memory \(shm\))"},
    {"locked-memory", error, certain, "InfiniBand could not lock its memory", kLockedMemory,
     R"(ibv_(?:reg_mr|create_cq|create_qp)\w* failed[:a-z]* Cannot allocate memory)"},
    {"duplicate-gpu", error, certain, "two ranks are on one GPU", kOwnGpu,
     "Duplicate GPU detected"},
    {"port-in-use", error, certain,
     "the port that the job meets on is taken, by another job or by what is left of this one",
     "end that process, or take a free port: `torchrun --standalone` does. Abreast needs none on "
     "one host",
     "(?i:address already in use)|EADDRINUSE"},
    {"name-is-loopback", error, certain,
     "a host's name resolves to loopback there, so its peers were told to connect to themselves",
     kRoutedAddress,
     R"((?:connect |remote=)\[127\.0\.1\.1\]|connect \[127\.0\.0\.1\]:\d+: Connection refused)"},
    {"wrong-interface", error, guess,
     "NCCL chose the interface {0}, and then could not connect. Excluding one in "
     "NCCL_SOCKET_IFNAME, as in ^docker0, lets lo back in",
     "name the interface that routes to the coordinator in NCCL_SOCKET_IFNAME"},
    {"name-unknown", error, certain,
     "the coordinator's name did not resolve. In Kubernetes it exists only once its pod runs",
     "retry the look-up until a deadline, as Abreast does; if it never resolves, check the name",
     "host not found: (?:Name or service not known|Temporary failure)|cannot be "
     "retrieved.{0,400}client socket has timed out"},
    {"unused-parameters", error, certain,
     "some parameters got no gradient on a rank, so DDP's reduction never finished",
     "give DDP find_unused_parameters=True, or use every parameter in every step. Abreast takes a "
     "missing gradient as zero",
     "Expected to have finished reduction in the prior iteration"},
    {"ranks-differ", error, certain, "the ranks were in different collectives: {0}",
     "make every rank take the same branches and the same number of steps; decide with a "
     "collective where the data decides"},
    {"ranks-missing", error, certain,
     "some ranks began a collective that others never did, or did with another size",
     "make every rank take the same branches and the same number of steps",
     R"([Mm]issing ranks:|Stalled ranks:|Detected mismatch between collectives|op\.preamble\.length <= op\.nbytes|the workers called different collectives|has left the loop after step)"},
    {"out-of-memory", error, certain,
     "a GPU ran out of memory. Replicas each hold the whole model, so more GPUs do not help by "
     "themselves",
     "lower the batch; or train with Abreast, which splits the model over the devices",
     "CUDA out of memory|OOM when allocating tensor|CUDA_ERROR_OUT_OF_MEMORY"},
    {"pods-pending", error, certain,
     "some pods have not been scheduled, and the others wait for them while the job shows as "
     "Running",
     "see `kubectl describe pod`; ask for no more GPUs than are free, and use gang scheduling",
     R"(\d/\d Pending|Insufficient nvidia\.com/gpu)"},
    {"pods-failing", error, certain,
     "some pods have failed or cannot start, and the others wait for them",
     "see `kubectl describe pod`, and `kubectl logs --previous`",
     R"(\d/\d (?:Init:)?(?:CrashLoopBackOff|Error \d|OOMKilled|ImagePullBackOff|ErrImagePull))"},
    {"hosts-missing", error, certain, "not every rank came to the start",
     "see the logs of those that are missing, and whether they can reach the coordinator's port",
     R"(seconds waiting for clients|Timed out initializing process group|client socket has timed out|RendezvousTimeoutError)"},
    {"worker-stuck", error, certain,
     "Abreast's watchdog found a worker frozen or stuck; its line names the device and the "
     "operation",
     "if it was only slow, raise --timeout; otherwise run `abreast doctor` on that host",
     "the worker is (?:frozen|alive but stuck)"},
    {"loss-not-finite", error, certain, "the loss became NaN or infinite",
     "look for such values in the data, and lower the learning rate",
     "the loss is not finite|loss: nan"},
    {"collective-timeout", error, guess,
     "a collective timed out, and the logs that were given agree on which. A rank that is missing "
     "from them was busy elsewhere, or a link hangs",
     "give the logs of all ranks; if all are in this collective, try NCCL_P2P_DISABLE=1"},
    {"peer-left", error, certain,
     "another rank closed its connection: it failed, or left its loop early. This rank is not the "
     "cause",
     "read the end of that rank's log; give every rank the same number of steps",
     "Connection (?:closed|reset) by peer|remote process exited"},
    {"gpus-not-loaded", error, certain,
     "TensorFlow could not load CUDA's libraries, and went on with the CPU",
     "install the CUDA and cuDNN that this TensorFlow was built for",
     "Skipping registering GPU devices"},
    {"no-gpu-visible", warning, certain,
     "CUDA could not start, or found no GPU, so this process works on the CPU",
     "see CUDA_VISIBLE_DEVICES, and whether the container or pod was given a GPU",
     "failed call to cuInit|No CUDA GPUs are available"},
    {"stops-on-several-gpus", warning, guess,
     "the log stops after start-up on {0} GPUs, with no step and no error. If the job hung there, "
     "the likeliest cause is broken peer-to-peer transfers, from the IOMMU or ACS",
     kPeerToPeer},
    {"stops-in-cluster", warning, guess,
     "the log stops after start-up, with no step and no error. If the job hung there, it waits for "
     "a peer: one that is not running, cannot be reached, or is behind a sidecar",
     R"(see `kubectl get pods` and the other logs; try sidecar.istio.io/inject: "false")"},
    {"stops-on-one-gpu", warning, guess,
     "the log stops after start-up on one GPU, with no step and no error. Links between GPUs "
     "cannot be the cause: look at the input, or at kernels being compiled for a newer card",
     "take a stack of the process, as `py-spy dump` does"},
    {"chief-without-gpu", warning, certain,
     "the chief trains on its CPU, and every step waits for it",
     "give the chief a GPU, or make it one more worker",
     R"(local_devices = \('/job:(?:chief|master)/task:0(?:/device:CPU:0)?',\))"},
    {"eager-execution", warning, certain,
     "eager execution is on, so the replicas run one after another, and several GPUs are slower "
     "than one",
     "remove run_eagerly=True and run_functions_eagerly, and put the step in tf.function",
     R"(Strategy eagerly has significant overhead|[,(.] run_eagerly = True|functions_eagerly\(True\)|functions_eagerly` option is set)"},
    {"no-strategy", warning, guess,
     "TensorFlow claimed {0} GPUs, and nothing shows a distribution strategy. It takes memory on "
     "all, and computes on the first",
     "train with `abreast train`, or build the model inside a MirroredStrategy's scope"},
    {"small-gpu-ignored", warning, certain,
     "TensorFlow left out a GPU for having few multiprocessors",
     "set TF_MIN_GPU_MULTIPROCESSOR_COUNT to its count",
     R"(Ignoring (?:visible )?gpu device.{0,200}(?:core|multiprocessor) count)"},
    {"acs-on", warning, guess,
     "ACS is on in a PCIe bridge, which sends peer-to-peer transfers through the processor or "
     "hangs them",
     "turn ACS off in the firmware, or with setpci; but not in a virtual machine, which needs it",
     R"(ACSCtl: SrcValid\+)"},
    {"sidecar-running", warning, guess,
     "the pod has an Istio sidecar, with which workers connect and then go silent", kNoSidecar,
     "istio-proxy|istio-init"},
    {"link-fallback", warning, certain,
     "a transport failed Abreast's link test, and the job went on with a slower one",
     "run `abreast doctor` there", "; then run with --forget-links"},

    // Tools' output.
    {"all-on-gpu-0", warning, guess, "{0} processes that have other GPUs hold memory on GPU 0 too",
     kOwnGpu},
    {"one-gpu-works", warning, guess, "GPU {0} works while {1} idle{2}",
     "the program does not spread its work; train with Abreast, or start a process for each GPU"},
    {"one-gpu-full", warning, guess,
     "GPU {0} is full beside empty ones, so the model is on it alone",
     "train with Abreast, which splits the model over the devices"},
    {"gpus-spinning", warning, guess,
     "every GPU in use is at 100% but draws little power, as when they wait in a collective that "
     "hangs",
     kPeerToPeer},
    {"peer-islands", warning, certain,
     "peer-to-peer links join only {0}. Traffic between those islands passes through the host",
     "keep a job within one island if it can be, and expect less from more GPUs; `abreast doctor` "
     "measures each link"},
    {"node-not-ready", warning, certain, "the node {0} takes no new pods",
     "see `kubectl describe node {0}`"},

    // This host.
    {"link-broken", error, certain, "{0} failed: {1}", "{2}"},
    {"gpu-unusable", error, certain, "{0}", "{1}"},
    {"driver-stuck", error, certain, "NVIDIA's driver does not answer",
     "see dmesg; the host may need a reboot"},
    {"no-driver", error, certain,
     "this host has an NVIDIA card, but its driver cannot be used: {0}",
     "install the driver; in a container, start it with --gpus all, or ask for nvidia.com/gpu"},
    {"launcher-invalid", error, certain, "{0}", "{1}"},
    {"interface-absent", error, certain, "{0} names no interface of this host", "use one of {1}"},
    {"gpus-hidden", warning, certain, "CUDA_VISIBLE_DEVICES leaves {0} of this host's {1} GPUs",
     "unset it to use them all"},
    {"gpu-in-use", warning, certain, "gpu:{0} has other users, which hold {1}",
     "end them, or leave that GPU out; Abreast plans within what is free"},
    {"iommu-translates", warning, guess,
     "an IOMMU translates the addresses of the GPU at {0}, which is known to hang peer-to-peer "
     "transfers",
     kPeerToPeer},
    {"shared-memory-small", warning, certain,
     "/dev/shm has {0}, which NCCL and data loaders soon fill", kSharedMemory},
    {"locked-memory-limit", warning, certain,
     "this host has InfiniBand, and a process may lock only {0}", kLockedMemory},
    {"cpu-quota", warning, certain, "a cgroup allows the time of {0}, though {1} can be seen",
     "raise the CPU limit; until then, programs that start a thread for each core are throttled"},
    {"interface-lets-loopback-in", warning, guess,
     "NCCL_SOCKET_IFNAME only excludes, and not lo, so NCCL may choose loopback",
     "name the interface to use, or add lo to those excluded"},
    {"pcie-narrow", warning, certain, "the GPU at {0} has {1} PCIe lanes of its {2}",
     "move it to a slot with all its lanes"},
    {"link-slow", warning, guess,
     "with {0}, the link between {1} and {2} carries {3} a second, and the usual one {4}",
     "see `nvidia-smi topo -m`; keep a job's heavy traffic on one side of it"},

    {"unrecognised", warning, certain,
     "{0} is no manifest, log or tool's output that Abreast knows, so nothing can be said of it",
     "docs/doctor.md lists what it reads"},
    {"read-in-part", warning, certain,
     "this file has more manifests and tables than are read; only its log lines were searched to "
     "the end",
     "give those apart"},
    {"unknown", note, certain, "unknown: {0}", "{1}"},
    {"no-known-cause", note, certain,
     "this shows none of the faults that Abreast knows, which does not prove that there is none",
     "give the logs of all ranks, with NCCL_DEBUG=INFO, and the manifest"},
    {"chief-trains", note, certain,
     "the chief is one of the {0} replicas: it takes part in each step, so it needs a GPU as the "
     "workers do",
     "count it in the global batch, and give it their resources"},
    {"never-restarts", note, certain, "{0} is never restarted, so one failure ends the run",
     "use OnFailure, and keep checkpoints on a volume"},
    {"own-name-is-loopback", note, certain,
     "this host's name resolves to {0}. Gloo and torchrun would tell that to other hosts",
     kRoutedAddress},
    {"shows", note, certain, "{0}", kNothing},
    {"harmless-shape", note, certain, "harmless: an optimisation of the collectives was skipped",
     kNothing, "Complete shape not known for"},
    {"harmless-eval-fn", note, certain, "harmless: the cluster has no evaluator", kNothing,
     "eval_(?:fn|strategy)`? is not passed in"},
    {"harmless-numa", note, certain, "harmless: the host reports no NUMA node for the GPU",
     kNothing, "successful NUMA node read from SysFS had negative value"},
    {"harmless-ipv6", note, certain, "harmless while peers start: a name has no IPv6 address yet",
     kNothing, "IPv6 network addresses of"},
});

}  // namespace

std::span<const Rule> rules() {
  return kRules;
}

}  // namespace abreast::engine::doctor
