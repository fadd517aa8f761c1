#include "base/endpoint.h"

#include "base/error.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr int kMostHosts = 1 << 16;
constexpr size_t kLongestName = 253;

// "08-10,12" to 08, 09, 10 and 12.
std::optional<std::vector<std::string>> expand_numbers(std::string_view list) {
  std::vector<std::string> numbers;
  for (const std::string& run : split(list, ',')) {
    const std::vector<std::string> ends = split(run, '-');
    const auto first = parse_number<int>(ends.front());
    const auto last = parse_number<int>(ends.back());
    if (ends.size() > 2 || !first || !last || *first > *last ||
        *last - *first + std::ssize(numbers) >= kMostHosts) {
      return std::nullopt;
    }
    for (int64_t number = *first; number <= *last; ++number) {
      numbers.push_back(fmt::format("{:0{}}", number, ends.front().size()));
    }
  }
  return numbers;
}

// Each stem becomes one name for each ending.
void extend(std::vector<std::string>& stems, const std::vector<std::string>& endings) {
  if (endings.size() == 1) {
    for (std::string& stem : stems) stem += endings.front();
    return;
  }
  for (const std::string& stem : std::exchange(stems, {})) {
    for (const std::string& ending : endings) stems.push_back(stem + ending);
  }
}

}  // namespace

std::string Endpoint::text() const {
  return fmt::format("{}:{}", host.find(':') == std::string::npos ? host : '[' + host + ']', port);
}

std::optional<Endpoint> parse_endpoint(std::string_view text) {
  text = trim(text);
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  std::string_view host = text.substr(0, colon);
  const bool is_bracketed = host.starts_with('[') && host.ends_with(']');
  if (is_bracketed) host = host.substr(1, host.size() - 2);
  const int port = parse_number<int>(text.substr(colon + 1)).value_or(0);
  if (host.empty() || host.find_first_of(is_bracketed ? " /[]" : " /[]:") != std::string::npos ||
      port < 1 || port > 65535) {
    return std::nullopt;
  }
  return Endpoint{std::string(host), port};
}

std::optional<std::vector<std::string>> expand_host_list(std::string_view list) {
  std::vector<std::string> hosts;
  std::vector<std::string> stems{""};  // of the names that the present item stands for
  for (size_t at = 0; at <= list.size(); ++at) {
    if (at == list.size() || list[at] == ',') {
      if (stems.front().empty()) return std::nullopt;
      hosts.insert(hosts.end(), stems.begin(), stems.end());
      stems = {""};
      continue;
    }
    std::optional<std::vector<std::string>> endings = std::vector{std::string(1, list[at])};
    if (list[at] == '[') {
      const size_t close = list.find(']', at);
      if (close == std::string_view::npos) return std::nullopt;
      endings = expand_numbers(list.substr(at + 1, close - at - 1));
      at = close;
    }
    if (!endings || hosts.size() + stems.size() * endings->size() > kMostHosts) return std::nullopt;
    if (stems.front().size() + endings->back().size() > kLongestName) return std::nullopt;
    extend(stems, *endings);
  }
  return hosts;
}

std::optional<std::vector<int>> expand_counts(std::string_view list) {
  std::vector<int> counts;
  for (const std::string& item : split(list, ',')) {
    const size_t times = item.ends_with(')') ? item.find("(x") : std::string::npos;
    const int count = parse_number<int>(item.substr(0, times)).value_or(0);
    const int repeats =
        times == std::string::npos
            ? 1
            : parse_number<int>(item.substr(times + 2, item.size() - times - 3)).value_or(0);
    if (count < 1 || count > kMostHosts || repeats < 1 || repeats > kMostHosts) return std::nullopt;
    counts.insert(counts.end(), repeats, count);
  }
  return counts;
}

}  // namespace abreast::engine
