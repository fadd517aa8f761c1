#include <gmock/gmock.h>
#include <unistd.h>

#include <cmath>

#include "base/file.h"
#include "core/report/console.h"
#include "core/report/files.h"
#include "core/report/table.h"
#include "core/report/verdict.h"

namespace abreast::engine::testing {
namespace {

TEST(History, KeepsAMetricsNameAsText) {
  const RunReport report{.history = {{1, {{"loss", 0.5}, {"=cmd|\"x\",y", 0.25}}}}};
  EXPECT_EQ(history_csv(report), "epoch,loss,\"'=cmd|\"\"x\"\",y\"\n1,0.5,0.25\n");
}

TEST(Scores, AreValidJsonEvenWhenNotFinite) {
  EXPECT_EQ(scores_json({{"loss", NAN}, {"acc", 1}}), "{\"loss\":null,\"acc\":1.0}\n");
}

// Two replicas that each took half of 1,000 batches in a second.
RunReport two_replicas(double wait_seconds) {
  const DeviceUsage usage{.samples = 4000,
                          .weight_bytes = 1000,
                          .compute_seconds = 1 - wait_seconds,
                          .wait_seconds = wait_seconds};
  return {
      .batch_size = 8,
      .devices = {{.name = "gpu:0", .usage = usage}, {.id = 1, .name = "gpu:1", .usage = usage}},
      .link_bytes_per_second = 1e9};
}

TEST(MonitorDecision, BlamesShortStepsOnlyIfTheLinkIsFast) {
  RunReport report = two_replicas(0.4);
  EXPECT_EQ(judge_run(report)->bottleneck, "small_batch");
  EXPECT_DOUBLE_EQ(*judge_run(report)->speed_up, 1.2);
  report.batch_size = 80;
  report.link_bytes_per_second = 3e5;
  EXPECT_EQ(judge_run(report)->bottleneck, "link");
}

TEST(MonitorDecision, SaysWhichBatchWouldUseAnIdleDevice) {
  RunReport report = two_replicas(0);
  report.devices[1].usage = {};
  report.layout.paying_batch_size = 2048;
  EXPECT_EQ(judge_run(report)->change, "raise --batch-size to 2,048");
}

TEST(MonitorDecision, AllowsForWhatOneDeviceGainsFromTheWholeBatch) {
  RunReport report = two_replicas(0);
  EXPECT_DOUBLE_EQ(*judge_run(report)->speed_up, 2);
  report.predicted_samples_per_second = 300;
  report.layout.single_samples_per_second = 200;
  EXPECT_DOUBLE_EQ(*judge_run(report)->speed_up, 1.5);
  report.layout.fits_one_device = false;
  EXPECT_EQ(describe_speed_up(*judge_run(report)), "no single device can hold this model");
}

TEST(DeviceTable, LinesUp) {
  const RunReport report{.steps = 12,
                         .samples_per_second = 1234.5,
                         .devices = {{.name = "cpu:0-3",
                                      .usage = {.samples = 120'000,
                                                .peak_memory_bytes = 5 << 20,
                                                .compute_seconds = 75,
                                                .wait_seconds = 0.5}}}};
  EXPECT_EQ(device_table(report),
            "device    samples      compute   waiting    input   peak memory\n"
            "cpu:0-3   120,000   1 min 15 s    0.50 s   0.00 s       5.0 MiB\n"
            "12 steps at 1,235 samples a second\n");
}

TEST(Console, WritesAPlainLineEveryTenSecondsOffATerminal) {
  const Descriptor file = anonymous_file("log");
  const std::unique_ptr<FILE, int (*)(FILE*)> stream(fdopen(dup(file.get()), "w"), fclose);
  Console console(stream.get());
  for (int step = 1; step <= 24; ++step) {
    console.show({"epoch 1/1", step, 30, 32, static_cast<double>(step), {{"loss", 0.5}}});
  }
  EXPECT_EQ(Mapping(file.get()).bytes(),
            "epoch 1/1  10/30  20.0 s left  32 samples/s  loss 0.5000\n"
            "epoch 1/1  20/30  10.0 s left  32 samples/s  loss 0.5000\n");
}

}  // namespace
}  // namespace abreast::engine::testing
