#include "apps/doctor/manifests.h"

#include <fmt/ranges.h>
#include <re2/re2.h>

#include "apps/doctor/fields.h"
#include "apps/doctor/launch_counts.h"
#include "base/text.h"

namespace abreast::engine::doctor {
namespace {

// Some pods that are alike.
struct Replicas {
  std::string role;
  const Yaml& spec;     // that has their number
  const Yaml& pod;      // with metadata and a spec
  const Yaml& trainer;  // their main container, or what a TrainJob has in its place
  int64_t count = 1;
  bool trains = true;

  const Yaml& resources() const {
    return trainer["resourcesPerNode"].exists() ? trainer["resourcesPerNode"]
                                                : trainer["resources"];
  }
};

// Wherever it stands, so that a field in the wrong place is reported as that alone.
int64_t gpus_in(const Yaml& value) {
  if (value.key.starts_with("nvidia.com/") || value.key == "amd.com/gpu") {
    if (value.key.find("gpu") != std::string::npos || value.key.find("mig-") != std::string::npos)
      return value.key.ends_with("gpu") ? parse_number<int64_t>(value.text).value_or(0) : 1;
  }
  int64_t most = 0;
  for (const Yaml& child : value.children) {
    const bool is_about_nodes =
        child.key == "nodeSelector" || child.key == "metadata" || child.key == "initContainers";
    if (!is_about_nodes) most = std::max(most, gpus_in(child));
  }
  return most;
}

// 0 if it is not given.
double cpus_of(const Replicas& replicas) {
  const Yaml& limit = replicas.resources()["limits"]["cpu"];
  const std::string& text =
      limit.exists() ? limit.text : replicas.resources()["requests"]["cpu"].text;
  return text.ends_with('m')
             ? parse_number<double>(text.substr(0, text.size() - 1)).value_or(0) / 1000
             : parse_number<double>(text).value_or(0);
}

std::string command_of(const Replicas& replicas) {
  std::string command;
  for (const char* key : {"command", "args"}) {
    for (const Yaml& word : replicas.trainer[key].children) command += word.text + ' ';
  }
  return command;
}

const Yaml& main_container(const Yaml& pod, std::string_view name) {
  const std::vector<Yaml>& containers = pod["spec"]["containers"].children;
  if (containers.empty()) return pod["spec"]["containers"];
  return *std::ranges::max_element(containers, {}, [&](const Yaml& container) {
    return std::pair(container["name"].text == name, gpus_in(container));
  });
}

class Judge {
 public:
  Judge(const Yaml& manifest, const std::string& file, Findings& findings)
      : manifest_(manifest), kind_(manifest["kind"].text), file_(file), findings_(findings) {
    if (kind_ == "TFJob") container_name_ = "tensorflow";
    if (kind_ == "PyTorchJob") container_name_ = "pytorch";
    list_replicas();
  }

  void run() const {
    std::vector<std::string> parts;
    for (const Replicas& replicas : all_) {
      const int64_t gpus = gpus_in(replicas.spec);
      parts.push_back(fmt::format("{} {} with {}{}", replicas.count, replicas.role,
                                  gpus == 0 ? "no GPU" : format_count(gpus, "GPU"),
                                  replicas.count > 1 ? " each" : ""));
      if (replicas.count == 0) continue;
      check_container(replicas);
      check_sidecars(replicas);
      check_restarts(replicas);
      if (replicas.trains) check_peers(replicas);
      if (replicas.trains) check_launcher(replicas, gpus);
      if (replicas.trains && gpus > 1) check_several_gpus(replicas, gpus);
    }
    findings_.add(
        "shows", at(manifest_["kind"]),
        fmt::format("a {} of {}", kind_, parts.empty() ? "no pods of its own" : list_some(parts)));
  }

 private:
  Evidence at(const Yaml& value) const {
    return {file_, value.line, std::string(trim(value.key + ": " + value.text))};
  }

  void add(const std::string& role, const Yaml& spec, const Yaml& pod, const Yaml& count,
           bool trains = true) {
    all_.push_back({role, spec, pod, main_container(pod, container_name_),
                    parse_number<int64_t>(count.text).value_or(1), trains});
  }

  void list_replicas() {
    const Yaml& spec = manifest_["spec"];
    for (const Yaml& roles : spec.children) {
      for (const Yaml& role : roles.key.ends_with("ReplicaSpecs") ? std::span(roles.children)
                                                                  : std::span<const Yaml>()) {
        const std::string name = lowercase(role.key);
        // With parameter servers, no step waits for the chief.
        const bool has_servers = roles["PS"].exists() && roles["PS"]["replicas"].text != "0";
        add(role.key, role, role["template"], role["replicas"],
            name == "worker" || (!has_servers && (name == "chief" || name == "master")));
      }
    }
    if (kind_ == "Pod") add("pod", spec, manifest_, spec["none"]);
    if (kind_ == "Job") add("pod", spec, spec["template"], spec["parallelism"]);
    for (const Yaml& job : spec["template"]["spec"]["replicatedJobs"].children) {
      add(job["name"].text, job["template"]["spec"], job["template"]["spec"]["template"],
          job["replicas"], job["name"].text == "node");
    }
    if (const Yaml& trainer = spec["trainer"]; trainer.exists()) {
      all_.push_back({"node", trainer, spec["none"], trainer,
                      parse_number<int64_t>(trainer["numNodes"].text).value_or(1)});
    }
  }

  void check_container(const Replicas& replicas) const {
    const Yaml& name = replicas.trainer["name"];
    if (!container_name_.empty() && name.exists() && name.text != container_name_) {
      Finding& finding = findings_.add("container-name", at(name), replicas.role, name.text, kind_,
                                       container_name_);
      std::tie(finding.wrong_word, finding.right_word) = std::tie(name.text, container_name_);
    }
    const Yaml& requested = replicas.resources()["requests"][kGpu];
    if (requested.exists() && !replicas.resources()["limits"][kGpu].exists())
      findings_.add("gpu-without-limit", at(requested), replicas.role);
  }

  void check_peers(const Replicas& replicas) const {
    const auto peer = std::ranges::find_if(all_, [&](const Replicas& other) {
      return &other != &replicas && other.trains && other.count > 0 && gpus_in(other.spec) > 0;
    });
    if (peer == all_.end()) return;
    if (gpus_in(replicas.spec) == 0)
      findings_.add("replica-without-gpu", at(replicas.spec), replicas.role, peer->role);
    const double cpus = cpus_of(replicas);
    if (cpus > 0 && cpus <= 1 && (cpus_of(*peer) == 0 || cpus_of(*peer) > 1))
      findings_.add("one-cpu", at(replicas.resources()), replicas.role, peer->role);
  }

  void check_launcher(const Replicas& replicas, int64_t gpus) const {
    const LaunchCounts counts =
        read_launch_counts(manifest_["spec"], replicas.trainer, command_of(replicas));
    if (gpus > 0 && counts.processes > gpus)
      findings_.add("more-processes-than-gpus", at(*counts.source), replicas.role, counts.processes,
                    format_count(gpus, "GPU"));
    if (counts.processes > 1 && counts.processes < gpus)
      findings_.add("fewer-processes-than-gpus", at(*counts.source), replicas.role,
                    counts.processes, gpus);
    int64_t pods = 0;
    for (const Replicas& other : all_)
      pods += other.trains ? std::clamp<int64_t>(other.count, 0, 1 << 30) : 0;
    if (kind_ == "PyTorchJob" && counts.hosts > 0 && counts.hosts != pods)
      findings_.add("host-count-differs", at(replicas.spec), replicas.role,
                    format_count(counts.hosts, "host"), format_count(pods, "pod"));
  }

  void check_several_gpus(const Replicas& replicas, int64_t gpus) const {
    static const RE2 launcher(
        R"(abreast|torchrun|torch\.distributed|horovodrun|mpirun|mpiexec|accelerate|deepspeed|\bray\b|\btune run|\.sh\b)");
    const std::string command = command_of(replicas);
    const Yaml& spec = manifest_["spec"];
    // An image's own command cannot be seen, and a runtime's is torchrun.
    bool is_one = replicas.trainer["command"].exists() && !RE2::PartialMatch(command, launcher);
    is_one |= spec["nprocPerNode"].text == "1" || replicas.trainer["numProcPerNode"].text == "1";
    is_one |= RE2::PartialMatch(command, "--nproc[_-]per[_-]node[ =]1 ");
    if (kind_ == "MPIJob") {
      const auto gives_slots = [](const Replicas& other) {
        return RE2::PartialMatch(command_of(other),
                                 " (?:-H|-N|--?host|--?npernode|--?oversubscribe) |ppr:");
      };
      is_one = parse_number<int64_t>(spec["slotsPerWorker"].text).value_or(1) == 1 &&
               std::ranges::none_of(all_, gives_slots);
    }
    if (is_one)
      findings_.add(
          "several-gpus-one-process",
          at(replicas.trainer["command"].exists() ? replicas.trainer["command"] : replicas.spec),
          replicas.role, gpus);

    const auto is_shared_memory = [](const Yaml& mount) {
      return mount["mountPath"].text.starts_with("/dev/shm");
    };
    if (replicas.pod.exists() && replicas.pod["spec"]["hostIPC"].text != "true" &&
        std::ranges::none_of(replicas.trainer["volumeMounts"].children, is_shared_memory)) {
      findings_.add("no-shared-memory",
                    at(replicas.resources().exists() ? replicas.resources() : replicas.spec),
                    replicas.role, gpus);
    }
  }

  void check_sidecars(const Replicas& replicas) const {
    for (const char* list : {"annotations", "labels"}) {
      for (const Yaml& entry : replicas.pod["metadata"][list].children) {
        const bool injects = (entry.key == "sidecar.istio.io/inject" && entry.text == "true") ||
                             (entry.key == "linkerd.io/inject" && entry.text == "enabled");
        if (injects) findings_.add("sidecar", at(entry), replicas.role, entry.key);
      }
    }
    for (const Yaml& container : replicas.pod["spec"]["containers"].children) {
      if (&container != &replicas.trainer && gpus_in(container) == 0)
        findings_.add("sidecar", at(container["name"]), replicas.role, container["name"].text);
    }
  }

  void check_restarts(const Replicas& replicas) const {
    const Yaml& policy = replicas.spec["restartPolicy"].exists()
                             ? replicas.spec["restartPolicy"]
                             : replicas.pod["spec"]["restartPolicy"];
    if (!RE2::FullMatch(policy.text, "|Always|OnFailure|Never|ExitCode|.*[{$].*"))
      findings_.add("restart-policy", at(policy), replicas.role, policy.text,
                    "there is no such policy");
    if (!replicas.trains) return;
    if (policy.text == "ExitCode")
      findings_.add("restart-policy", at(policy), replicas.role, policy.text,
                    "only a status of 128 or more is tried again, so a worker that loses its peer "
                    "ends the run");
    if (policy.text == "Always")
      findings_.add("restart-policy", at(policy), replicas.role, policy.text,
                    "a worker that has finished starts over");
    // A Job makes a new pod instead, unless it is told not to.
    const bool is_replaced =
        (kind_ == "Job" || kind_.ends_with("Runtime")) && replicas.spec["backoffLimit"].text != "0";
    if (policy.text == "Never" && !is_replaced)
      findings_.add("never-restarts", at(policy), replicas.role);
  }

  const Yaml& manifest_;
  std::string kind_;
  const std::string& file_;
  Findings& findings_;
  std::string container_name_;
  std::vector<Replicas> all_;
};

void judge(Yaml& manifest, const std::string& file, Findings& findings) {
  const Yaml& kind = manifest["kind"];
  if (kind.text.ends_with("List")) {
    for (Yaml item : manifest["items"].children) judge(item, file, findings);
  } else if (is_known_kind(kind.text)) {
    check_fields(manifest, file, findings);
    Judge(manifest, file, findings).run();
  } else if (kind.exists()) {
    findings.add("unknown", {file, kind.line, "kind: " + kind.text},
                 fmt::format("a {} is not among the kinds that are checked", kind.text),
                 "check it with `kubectl apply --dry-run=server`");
  }
}

}  // namespace

void read_manifests(const std::vector<Line>& lines, const std::string& file, Findings& findings) {
  for (const std::vector<Line>& block : find_manifests(lines)) {
    try {
      Yaml manifest = parse_yaml(block);
      judge(manifest, file, findings);
    } catch (const BadYaml& error) {
      const auto line = std::ranges::find(block, error.line(), &Line::number);
      findings.add("manifest-unreadable",
                   {file, error.line(), std::string(trim(line->text.substr(0, 200)))},
                   error.what());
      check_words(block, file, findings);
    }
  }
}

}  // namespace abreast::engine::doctor
