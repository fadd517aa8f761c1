#include "agent/cluster/launchers.h"

#include "support/errors.h"

namespace abreast::engine::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::string summary(const Variables& variables, const ClusterOptions& options = {}) {
  const Cluster cluster = read_cluster(options, variables);
  return fmt::format("{} {}/{} {}", cluster.launcher, cluster.rank, cluster.size,
                     cluster.coordinator.empty() ? "" : cluster.coordinator[0].text());
}

Variables with(Variables variables, const Variables& changes) {
  for (const auto& [name, value] : changes) variables[name] = value;
  return variables;
}

Variables tf_config(const std::string& cluster, const std::string& type, int index) {
  return {
      {"TF_CONFIG", fmt::format(R"({{"cluster": {{{}}}, "task": {{"type": "{}", "index": {}}}}})",
                                cluster, type, index)}};
}

TEST(TfConfig, PutsTheChiefFirst) {
  const std::string workers = R"("worker": ["w0:1", "[::1]:2"], "ps": ["p:1"])";
  EXPECT_EQ(summary(tf_config(workers, "worker", 1)), "TF_CONFIG 1/2 w0:1");
  for (const std::string chief : {"chief", "master"}) {
    const std::string all = fmt::format(R"({}, "{}": ["c:2222"])", workers, chief);
    EXPECT_EQ(summary(tf_config(all, chief, 0)), "TF_CONFIG 0/3 c:2222");
    EXPECT_EQ(read_cluster({}, tf_config(all, "worker", 1)).task_name(2), "worker 1 ([::1]:2)");
  }
  EXPECT_EQ(summary(tf_config(R"("worker": {"10": "b:1", "2": "a:1"})", "worker", 10)),
            "TF_CONFIG 1/2 a:1");
  for (const char* type : {"ps", "evaluator"}) {
    EXPECT_THAT(read_cluster({}, tf_config(workers, type, 0)).bystander, HasSubstr("no work"));
  }
  EXPECT_EQ(summary({{"TF_CONFIG", "{}"}}), " 0/1 ");
}

TEST(Launchers, NameTheVariableAndTheFieldThatIsMalformed) {
  const Variables pod{{"PET_NNODES", "2"},
                      {"PET_NODE_RANK", "1"},
                      {"PET_MASTER_ADDR", "m"},
                      {"PET_MASTER_PORT", "1"}};
  const std::vector<std::pair<Variables, std::string>> cases{
      {{{"TF_CONFIG", "{'cluster': 1}"}}, "TF_CONFIG is not valid JSON"},
      {tf_config(R"("worker": ["a:1", "b"])", "worker", 0),
       "TF_CONFIG: cluster.worker[1] must be HOST:PORT"},
      {tf_config(R"("workers": ["a:1"])", "worker", 0), "cluster.workers is not known"},
      {tf_config(R"("worker": ["a:1"])", "worker", 1), "task.index is 1"},
      {tf_config(R"("worker": ["a:1"])", "Worker", 0), "task.type must be"},
      {tf_config(R"("chief": ["a:1", "b:1"])", "chief", 0), "cluster.chief makes a second chief"},
      {tf_config(R"("worker": {"3": "a:1"})", "worker", 3), "cluster.worker names no other worker"},
      {{{"TF_CONFIG", R"({"sparseCluster": {}})"}}, "sparseCluster names no other worker"},
      {with(pod, {{"PET_NODE_RANK", "2"}}),
       "PET_NODE_RANK must be a whole number from 0 to 1, not '2'"},
      {with(pod, {{"PET_NNODES", "1:4"}}), "PET_NNODES must be"},
      {with(pod, {{"PET_MASTER_PORT", "http"}}), "PET_MASTER_PORT must be"},
      {with(pod, {{"PET_MASTER_ADDR", ""}}), "PET_MASTER_ADDR is not set"},
      {with(pod, {{"PET_NPROC_PER_NODE", "all"}}), "PET_NPROC_PER_NODE must be"},
      {{{"SLURM_JOB_ID", "1"},
        {"SLURM_PROCID", "0"},
        {"SLURM_NTASKS", "2"},
        {"SLURM_STEP_NODELIST", "n[1-"}},
       "SLURM_STEP_NODELIST must be"},
      {{{"OMPI_COMM_WORLD_SIZE", "2"},
        {"OMPI_COMM_WORLD_RANK", "0"},
        {"OMPI_COMM_WORLD_LOCAL_SIZE", "1"}},
       "Open MPI does not say where"}};
  for (const auto& entry : cases) {
    EXPECT_THAT([&] { read_cluster({}, entry.first); }, refuses(entry.second));
  }
}

TEST(Launchers, CountPodsAndNotProcessesUnderKubeflow) {
  const Variables pod{{"MASTER_ADDR", "m"},       {"MASTER_PORT", "23456"}, {"RANK", "1"},
                      {"WORLD_SIZE", "8"},        {"PET_NNODES", "2"},      {"PET_NODE_RANK", "1"},
                      {"PET_NPROC_PER_NODE", "4"}};
  EXPECT_EQ(summary(pod), "PyTorchJob 1/2 m:23456");
  EXPECT_EQ(read_cluster({}, pod).most_devices, 4);
  const Variables inside =
      with(pod, {{"RANK", "5"}, {"LOCAL_RANK", "1"}, {"LOCAL_WORLD_SIZE", "4"}});
  EXPECT_EQ(summary(inside), "torchrun 5/8 m:23456");
  EXPECT_EQ(summary(pod, {.coordinator = Endpoint{"other", 1}}), "PyTorchJob 1/2 other:1");
  EXPECT_EQ(summary(pod, {.hosts = 1}), "--coordinator 0/1 ");
}

TEST(Launchers, TellABatchScriptFromAStepUnderSlurm) {
  const Variables script{{"SLURM_JOB_ID", "7"},
                         {"SLURM_JOB_NUM_NODES", "4"},
                         {"SLURM_NTASKS", "5"},
                         {"SLURM_PROCID", "0"}};
  EXPECT_EQ(summary(script), " 0/1 ");
  EXPECT_THAT(read_cluster({}, script).warning, HasSubstr("srun"));
  const Variables step = with(script, {{"SLURM_PROCID", "4"},
                                       {"SLURM_STEP_NODELIST", "gnode[10,20-22]"},
                                       {"SLURM_STEP_TASKS_PER_NODE", "2,1(x3)"}});
  EXPECT_THAT(summary(step), ::testing::StartsWith("Slurm 4/5 gnode10:"));
  EXPECT_EQ(read_cluster({}, step).task_name(2), "task 2 (gnode20)");
  EXPECT_NE(summary(step), summary(with(step, {{"SLURM_JOB_ID", "8"}})));
}

TEST(Launchers, LookForTheChiefBesideMpirunOrHorovodrun) {
  EXPECT_THAT(summary({{"OMPI_COMM_WORLD_SIZE", "4"},
                       {"OMPI_COMM_WORLD_RANK", "3"},
                       {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                       {"OMPI_MCA_orte_hnp_uri", "1530265600.0;tcp://10.0.0.1,172.17.0.1:55221"}}),
              ::testing::StartsWith("Open MPI 3/4 10.0.0.1:"));
  EXPECT_THAT(summary({{"HOROVOD_SIZE", "2"},
                       {"HOROVOD_RANK", "1"},
                       {"HOROVOD_LOCAL_SIZE", "1"},
                       {"HOROVOD_GLOO_RENDEZVOUS_ADDR", "10.0.0.2"}}),
              ::testing::StartsWith("horovodrun 1/2 10.0.0.2:"));
}

TEST(Launchers, TellAShellInASlurmTaskFromTheTask) {
  const Variables step{{"SLURM_JOB_ID", "7"},       {"SLURM_NTASKS", "4"},
                       {"SLURM_PROCID", "0"},       {"SLURM_STEP_NODELIST", "gnode10"},
                       {"SLURM_PTY_PORT", "40001"}, {"SLURM_TASK_PID", "100"}};
  const Cluster typed = read_cluster({}, step, {{{101, 101}, {100, 100}}});
  EXPECT_EQ(typed.size, 1);
  EXPECT_THAT(typed.warning, HasSubstr("start it with srun"));
  EXPECT_EQ(read_cluster({}, step, {{{100, 100}}}).size, 4) << "the task itself";
  EXPECT_EQ(read_cluster({}, step, {{{101, 100}, {100, 100}}}).size, 4) << "in the task's script";
}

TEST(Launchers, FindMpichsLauncherThroughItsProxy) {
  const Variables task{{"PMI_RANK", "3"}, {"PMI_SIZE", "4"}, {"MPI_LOCALNRANKS", "2"}};
  const auto under = [&](const char* port) {
    return read_cluster(
        {}, task,
        {{{9, 9, {"abreast"}}, {8, 8, {"/usr/bin/hydra_pmi_proxy", "--control-port", port}}}});
  };
  const Cluster cluster = under("alpha:36429");
  EXPECT_EQ(fmt::format("{}/{} {}", cluster.rank, cluster.size, cluster.coordinator.at(0).host),
            "3/4 alpha");
  EXPECT_NE(cluster.job, under("alpha:36430").job);
  EXPECT_THAT([&] { read_cluster({}, task, {}); }, refuses("MPICH does not say where"));
}

TEST(Launchers, TellOpenMpisOwnBindingFromTheUsers) {
  const auto is_default = [](const Variables& variables, const std::vector<std::string>& parent) {
    return read_cluster({}, variables, {{{8, 8, parent}}}).is_bound_by_default;
  };
  const Variables four{{"OMPI_MCA_orte_bound_at_launch", "1"}};
  EXPECT_TRUE(is_default(four, {"mpirun"}));
  EXPECT_FALSE(
      is_default(with(four, {{"OMPI_MCA_hwloc_base_binding_policy", "core"}}), {"mpirun"}));
  const Variables five{{"PRTE_LAUNCHED", "1"}};
  EXPECT_TRUE(is_default(five, {"prterun", "-np", "2", "abreast", "train", "binding.keras"}));
  EXPECT_FALSE(is_default(five, {"prterun", "--map-by", "slot:PE=2", "abreast"}));
  EXPECT_FALSE(is_default({}, {"taskset"}));
}

TEST(Launchers, WantAllThreeOptionsForBareMachines) {
  const Endpoint chief{"::1", 7};
  EXPECT_EQ(summary({}, {chief, 3, 2}), "--coordinator 2/3 [::1]:7");
  EXPECT_THAT([&] { summary({}, {chief, 3, 3}); }, refuses("--host-rank must be from 0 to 2"));
  EXPECT_THAT([&] { summary({}, {chief, 3}); }, refuses("go together"));
  EXPECT_THAT([&] { summary({}, {chief}); }, refuses("--coordinator needs --hosts"));
}

TEST(HostList, ExpandsAsSlurmDoes) {
  EXPECT_THAT(expand_host_list("n[08-10],r[1-2]c[3,5]x,login").value(),
              ElementsAre("n08", "n09", "n10", "r1c3x", "r1c5x", "r2c3x", "r2c5x", "login"));
  for (const char* list : {"", "a,,b", "n[2-1]", "n[x]", "n[1-99999999]", "a[1-999]b[1-999]"}) {
    EXPECT_FALSE(expand_host_list(list)) << list;
  }
}

TEST(Endpoint, NeedsBracketsAroundAnIpv6Address) {
  EXPECT_EQ(parse_endpoint("[fd00::1]:80"), (Endpoint{"fd00::1", 80}));
  for (const char* text : {"host", "fd00::1", ":80", "host:0", "host:65536", "grpc://host:80"}) {
    EXPECT_FALSE(parse_endpoint(text)) << text;
  }
}

}  // namespace
}  // namespace abreast::engine::testing
