#pragma once

#include <string_view>
#include <utility>
#include <vector>

namespace abreast::engine::doctor {

// What a log shows of its job. None is a finding by itself.
enum class Sign {
  card,
  visible,
  bus,
  rank,
  interrupt,
  peers,
  job,
  ranks,
  processes,
  host,
  network_route,
  empty_bar,
  strategy,
  collective_strategy,
  interface,
  no_connection,
  watchdog,
  rendezvous,
  start,
  progress,
  failure,
  frame,
  exception,
  ignored_exception,
  framework
};

// With the expressions that find them.
const std::vector<std::pair<Sign, std::string_view>>& signs();

}  // namespace abreast::engine::doctor
