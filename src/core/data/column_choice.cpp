#include "core/data/column_choice.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "core/data/columns.h"

namespace abreast::engine {
namespace {

class Chooser {
 public:
  Chooser(CsvLayout& layout, const std::string& name, const CsvOptions& options,
          const KnownColumns& known)
      : layout_(layout), name_(name), options_(options), known_(known) {}

  std::vector<std::string> run() && {
    const bool goes_by_name = !known_.inputs.empty() && !layout_.names.empty();
    const bool follows_table = goes_by_name && known_.of == KnownColumns::Of::earlier_table;
    std::vector<bool> is_feature(std::max(layout_.width, layout_.names.size()), true);
    for (size_t i = 0; !follows_table && i < options_.skipped.size(); ++i)
      is_feature[column(options_.skipped[i])] = false;
    if (!options_.label.empty()) {
      if (follows_table && !known_.label.empty())
        layout_.label = match_names({known_.label}, layout_.names).front();
      if (!layout_.label) layout_.label = column(options_.label);
      is_feature[*layout_.label] = false;
    }
    for (size_t i = 0, end = count_index_columns(); i < end; ++i) {
      if (is_feature[i])
        remarks_.push_back(fmt::format("column {} is left out, as an index", i + 1));
      is_feature[i] = false;
    }
    for (size_t i = 0; i < layout_.width; ++i) {
      if (is_feature[i]) layout_.features.push_back(i);
    }
    for (size_t i = layout_.width; i < is_feature.size(); ++i) {
      if (is_feature[i])
        remarks_.push_back(fmt::format("'{}' is left out, being empty", layout_.names[i]));
    }
    if (goes_by_name) order_by_name();
    if (!known_.inputs.empty() && !goes_by_name)
      remarks_.push_back("they are taken to be in the order of " + known_.file);
    if (layout_.features.empty())
      throw bad_input("{} has no column left for the model's input", name_);
    return std::move(remarks_);
  }

 private:
  std::optional<size_t> column_by_place(const std::string& given) const {
    if (given == "first") return 0;
    if (given == "last") return layout_.width - 1;
    const std::optional<int64_t> number = parse_number<int64_t>(given);
    if (!number) return std::nullopt;
    if (*number >= 1 && std::cmp_less_equal(*number, layout_.width)) return *number - 1;
    throw bad_input("{} has no column {}: they count from 1 to {}", name_, given, layout_.width);
  }

  size_t column(const std::string& given) const {
    const std::vector<std::string>& names = layout_.names;
    const std::optional<int64_t> number = parse_number<int64_t>(given);
    if (number && *number >= 1 && std::cmp_less_equal(*number, layout_.width)) return *number - 1;
    const bool is_exact = std::ranges::count(names, given) > 0;
    const auto is_meant = [&](const std::string& name) {
      return is_exact ? name == given : folded_name(name) == folded_name(given);
    };
    // "last" is a place, even beside a column that is named "Last".
    const bool is_place = !is_exact && (given == "first" || given == "last");
    const auto count = is_place ? 0 : std::ranges::count_if(names, is_meant);
    if (count == 1) return std::ranges::find_if(names, is_meant) - names.begin();
    if (count > 1) throw bad_input("{} has {} columns named '{}'", name_, count, given);
    if (const std::optional<size_t> place = column_by_place(given)) return *place;
    throw bad_input("{} has no column '{}'", name_, given)
        .with_hint(names.empty() ? "it has no header, so give the column's number, counted from 1"
                                 : fmt::format("did you mean '{}'?", nearest(given, names)));
  }

  // pandas and R write their rows' index first, with no name. Once pandas has read such a file, it
  // calls that column "Unnamed: 0".
  size_t count_index_columns() const {
    const auto is_named = [](const std::string& name) {
      return !name.empty() && !name.starts_with("Unnamed: 0");
    };
    const auto first = std::ranges::find_if(layout_.names, is_named);
    return first == layout_.names.end() ? 0 : first - layout_.names.begin();
  }

  void order_by_name() {
    std::vector<std::string> names;
    names.reserve(layout_.features.size());
    for (const size_t i : layout_.features) names.push_back(layout_.names[i]);
    const std::vector<std::optional<size_t>> places = match_names(known_.inputs, names);
    std::vector<size_t> features;
    std::vector<std::string> missing;
    std::vector<bool> is_used(names.size());
    for (size_t i = 0; i < places.size(); ++i) {
      if (!places[i]) {
        missing.push_back(fmt::format("'{}'", known_.inputs[i]));
        continue;
      }
      features.push_back(layout_.features[*places[i]]);
      is_used[*places[i]] = true;
    }
    std::vector<std::string> others;
    for (size_t i = 0; i < names.size(); ++i) {
      if (!is_used[i]) others.push_back(fmt::format("'{}'", names[i]));
    }
    if (known_.of == KnownColumns::Of::starting_model && !(missing.empty() && others.empty())) {
      remarks_.push_back(
          fmt::format("they are not those of {}, and go in their own order", known_.file));
      return;
    }
    if (!missing.empty()) {
      throw bad_input("{} lacks {} that {} has: {}", name_,
                      missing.size() == 1 ? "an input column" : "input columns", known_.file,
                      list_some(missing))
          .with_hint(others.empty()
                         ? "columns are matched by name, and each one is needed"
                         : "columns are matched by name; its others are " + list_some(others));
    }
    if (!std::ranges::is_sorted(features))
      remarks_.push_back("they are put in the order of " + known_.file);
    if (!others.empty()) remarks_.push_back("left out, as no input: " + list_some(others));
    layout_.features = features;
  }

  CsvLayout& layout_;
  const std::string& name_;
  const CsvOptions& options_;
  const KnownColumns& known_;
  std::vector<std::string> remarks_;
};

}  // namespace

std::vector<std::string> choose_columns(CsvLayout& layout, const std::string& name,
                                        const CsvOptions& options, const KnownColumns& known) {
  return Chooser(layout, name, options, known).run();
}

}  // namespace abreast::engine
