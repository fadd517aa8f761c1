#pragma once

namespace abreast::engine::sharding {

// Gives every operator its kernel for sharded tensors. Making such a tensor calls this.
void install_kernels();
// Does the same for the operators that libraries have defined since then.
void install_new_kernels();

}  // namespace abreast::engine::sharding
