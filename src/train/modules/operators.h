#pragma once

namespace abreast::engine {

// Replaces a few of LibTorch's composite operators for the rest of the process, whichever language
// calls them. Ours know that a layer treats its samples apart, and so can give a rank's rows to
// kernels that have no rule, our own among them. On other tensors they do what LibTorch's do.
void take_over_operators();

}  // namespace abreast::engine
