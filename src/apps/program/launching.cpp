#include "apps/program/launching.h"

#include "base/file.h"
#include "base/overloaded.h"

namespace abreast::engine {

std::vector<std::string> own_command() {
  std::vector<std::string> words;
  const std::string all = read_text("/proc/self/cmdline").value();
  for (size_t begin = 0; begin < all.size(); begin += words.back().size() + 1)
    words.emplace_back(all.c_str() + begin);
  words.front() = std::filesystem::read_symlink("/proc/self/exe");
  return words;
}

Options read_options(const Arguments& arguments, Task task) {
  const std::vector<Option> known = options_for_programs(task);
  Options options;
  for (auto [name, argument] : arguments) {
    std::ranges::replace(name, '_', '-');
    const Overloaded spell{
        [](const Shape& sizes) { return fmt::format("{}", fmt::join(sizes, ",")); },
        [](const std::shared_ptr<const Object>& object) -> std::string {
          throw bad_input("object(\"{}\") is for a layer's settings, and not for options",
                          object->kind);
        },
        [](const auto& value) { return fmt::format("{}", value); }};
    find_option(known, name).set(options, std::visit(spell, argument.value));
  }
  return options;
}

}  // namespace abreast::engine
