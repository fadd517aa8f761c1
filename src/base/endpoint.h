#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace abreast::engine {

struct Endpoint {
  std::string host;  // a name, or an address without brackets
  int port = 0;

  std::string text() const;
  bool operator==(const Endpoint&) const = default;
};

// "host:2222" or "[::1]:2222".
std::optional<Endpoint> parse_endpoint(std::string_view text);

// Slurm's "gnode[10,20-22],login". Nothing if it is malformed.
std::optional<std::vector<std::string>> expand_host_list(std::string_view list);
// Slurm's "2(x3),1".
std::optional<std::vector<int>> expand_counts(std::string_view list);

}  // namespace abreast::engine
