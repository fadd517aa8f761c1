// Takes the place of nccl.cpp in a build without CUDA.

#include "runtime/comm/connect.h"

namespace abreast::engine {

std::unique_ptr<Communicator> connect_nccl(const Rendezvous& /*rendezvous*/,
                                           const Membership& /*member*/) {
  throw bad_input("this build has no NCCL, because it was made without CUDA");
}

}  // namespace abreast::engine
