#pragma once

// Faults for the faulty worker, at points that no signal from outside could hit. TEST_FAULTS has
// any number, between semicolons, each of them words such as these:
//
//   worker=1 at=all_reduce after=20 do=kill once=/tmp/flag
//
//   worker   its id; every worker if left out
//   at       start, connect, all_reduce, exchange, compute, input, or write (to a staging file)
//   after    how many of those pass unharmed first
//   times    how many it then strikes; 1 if left out
//   route    only on shm or gloo
//   core     only in a worker that is pinned to this one
//   once     only if this file does not exist; it is made when the fault strikes
//   log      a file that gets a line each time it strikes, with the time
//   do       kill, stop, crash, hang, hang-after, sleep:SECONDS, corrupt, or terminate (which is
//            done to the supervisor); and in compute, broadcast or resize (a collective that no
//            other calls), or leave

#include "runtime/worker/worker.h"

namespace abreast::engine::testing {

void arm_faults();
void work_with_faults(const Job& job, Worker& worker);
std::unique_ptr<Communicator> connect_with_faults(Transport transport, const Rendezvous& rendezvous,
                                                  const Membership& member);

}  // namespace abreast::engine::testing
