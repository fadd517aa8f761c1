#include "apps/abreast/examine.h"

#include "agent/run/run_folder.h"
#include "apps/doctor/diagnosis.h"
#include "base/text.h"
#include "core/report/files.h"
#include "core/report/table.h"
#include "core/report/verdict.h"

namespace abreast::engine {

Examination consult_doctor(const Invocation& invocation, const Environment& environment) {
  const doctor::Diagnosis diagnosis = diagnose(invocation.files, invocation.options, environment);
  const bool has_error = diagnosis.findings.has_error();
  if (!invocation.prints_patch)
    return {invocation.json ? diagnosis_json(diagnosis) : diagnosis_text(diagnosis), has_error};
  std::string patch = diagnosis_patch(diagnosis);
  if (patch.empty())
    environment.console.say(
        "note: nothing here is certain enough to patch; leave out --fix to see the findings");
  return {std::move(patch), has_error};
}

std::string show_run(const Invocation& invocation, Console& console) {
  RunReport report = read_run(invocation.run_folder);
  if (!invocation.baseline.empty()) measure_against(report, read_run(invocation.baseline));
  if (invocation.json) return report_json(report);
  std::string text = fmt::format("status: {}\n", printable(report.status));
  if (!report.history.empty())
    text += fmt::format("epoch {}  {}\n", report.history.back().epoch,
                        format_scores(report.history.back().scores));
  for (const auto& [kind, device, step, message] : report.events) {
    text += printable(fmt::format("step {}: {}{}: {}\n", step, kind,
                                  device.empty() ? "" : ", " + device, message));
  }
  text += device_table(report);
  try {
    text += fmt::format("the page is {}\n", write_page(invocation.run_folder, report).string());
  } catch (const Error& error) {
    console.say(fmt::format("warning: {}", error.what()));
  }
  return text;
}

}  // namespace abreast::engine
