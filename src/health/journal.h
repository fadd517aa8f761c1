#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <functional>
#include "base/file.h"
#include "health/vitals.h"

namespace abreast {

// A worker's vitals, in memory that it shares with its supervisor. Writing takes no lock and no
// system call, and what was written can be read after the worker has frozen or died.
class Journal {
 public:
  // An empty file for one.
  static Descriptor make_file();

  Journal() : Journal(make_file().get()) {}
  explicit Journal(int file) : mapping_(file, Mapping::Access::write) {}

  // From the worker's main thread. Each of the first three counts as progress.
  void enter(Phase phase, std::string_view subject = {});
  void enter(const Doing& doing);
  void tick() { enter(doing_); }
  const Doing& doing() const { return doing_; }
  void begin_collective(const CommCall& call);
  void set_step(int64_t step) { doing_.step = step; }
  void set_step_seconds(double seconds);
  // It is told of each entry.
  void observe(std::function<void(const Doing&)> observer) { observer_ = std::move(observer); }

  // From the worker's other thread.
  void beat(Backlog backlog = Backlog::none);

  // From anywhere.
  int64_t progress() const;
  Vitals read() const;

 private:
  struct Page;
  Page& page() const;

  Mapping mapping_;
  Doing doing_;
  std::function<void(const Doing&)> observer_;
};

}  // namespace abreast
