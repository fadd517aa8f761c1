#include "core/report/tools.h"

#include <boost/crc.hpp>
#include <nlohmann/json.hpp>
#include <protozero/pbf_writer.hpp>

#include "base/json.h"
#include "core/report/table.h"

namespace abreast::engine {
namespace {

// Castagnoli's CRC, masked as a TFRecord has it.
uint32_t masked_checksum(std::string_view bytes) {
  boost::crc_optimal<32, 0x1edc6f41, ~0U, ~0U, true, true> crc;
  crc.process_bytes(bytes.data(), bytes.size());
  return std::rotr<uint32_t>(crc.checksum(), 15) + 0xa282ead8;
}

template <typename T>
std::string bytes_of(T number) {
  return {reinterpret_cast<const char*>(&number), sizeof number};
}

std::string record(const std::string& event) {
  const std::string length = bytes_of<uint64_t>(event.size());
  return length + bytes_of(masked_checksum(length)) + event + bytes_of(masked_checksum(event));
}

// The numbers of the fields in TensorFlow's event.proto and summary.proto.
enum EventField : uint8_t { wall_time = 1, step = 2, file_version = 3, summary = 5 };
enum SummaryField : uint8_t { value = 1 };
enum ValueField : uint8_t { tag = 1, simple_value = 2 };

}  // namespace

std::string tensorboard_events(const RunReport& report) {
  double time = report.start_time;
  std::string version;
  protozero::pbf_writer first(version);
  first.add_double(wall_time, time);
  first.add_string(file_version, "brain.Event:2");
  std::string file = record(version);
  for (size_t row = 0; row < report.history.size(); ++row) {
    const auto& [epoch, scores] = report.history[row];
    const bool has_step = !scores.empty() && scores.front().first == "step";
    // Within an epoch, each row's time counts from the epoch's start.
    const bool goes_on = row > 0 && report.history[row - 1].epoch == epoch;
    time += report.epoch_seconds.at(row) - (goes_on ? report.epoch_seconds[row - 1] : 0);
    std::string event;
    {
      protozero::pbf_writer fields(event);
      fields.add_double(wall_time, time);
      fields.add_int64(step, has_step ? std::llround(scores.front().second) : epoch);
      protozero::pbf_writer values(fields, summary);
      for (const auto& [name, score] : std::span(scores).subspan(has_step ? 1 : 0)) {
        protozero::pbf_writer one(values, value);
        one.add_string(tag, name);
        one.add_float(simple_value, static_cast<float>(score));
      }
    }
    file += record(event);
  }
  return file;
}

std::string trace_json(const RunReport& report) {
  Json events = Json::array();
  for (const DeviceRecord& device : report.devices) {
    events.push_back({{"ph", "M"},
                      {"name", "process_name"},
                      {"pid", device.id + 1},
                      {"args", {{"name", device_label(report, device)}}}});
    for (const Span& span : device.timeline) {
      // In whole microseconds, so that rounding cannot make neighbours overlap.
      const int64_t begin = std::llround(1e6 * span.begin);
      events.push_back({{"ph", "X"},
                        {"name", span.name.empty() ? span.activity : span.name},
                        {"cat", span.activity},
                        {"pid", device.id + 1},
                        {"tid", 1},
                        {"ts", begin},
                        {"dur", std::llround(1e6 * (span.begin + span.seconds)) - begin},
                        {"args", {{"step", span.step}}}});
    }
  }
  return to_line({{"traceEvents", events}, {"displayTimeUnit", "ms"}}) + '\n';
}

}  // namespace abreast::engine
