#pragma once

#include <optional>
#include <span>
#include <vector>

// Columns may be named by numbers: wavelengths, years, or pandas' 0, 1, 2.
namespace abreast::engine {

// Nothing for a cell that is no number.
using RowOfNumbers = std::vector<std::optional<float>>;

enum class FirstRow { sample, doubtful, header };

// Such names rise or fall along the row, often in even steps, and are unlike the rows below them.
FirstRow judge_first_row(const RowOfNumbers& first, std::span<const RowOfNumbers> below);

}  // namespace abreast::engine
