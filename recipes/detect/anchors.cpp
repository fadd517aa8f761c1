#include "detect/anchors.h"

#include <charconv>

#include "detect/framing.h"

namespace recipes::detect {
namespace {

double iou(const Extent& a, const Extent& b) {
  return iou(Box{0, 0, a.width, a.height}, Box{0, 0, b.width, b.height});
}

// Lloyd's steps. Means do not quite maximise IoU, so they need not come to rest.
void settle(const std::vector<Extent>& boxes, std::vector<Extent>& anchors) {
  for (int step = 0; step < 50; ++step) {
    std::vector<Extent> sums(anchors.size());
    std::vector<double> counts(anchors.size());
    for (const Extent& box : boxes) {
      const size_t best = best_anchor(box, anchors);
      sums[best] = {sums[best].width + box.width, sums[best].height + box.height};
      ++counts[best];
    }
    for (size_t i = 0; i < anchors.size(); ++i) {
      if (counts[i] > 0) anchors[i] = {sums[i].width / counts[i], sums[i].height / counts[i]};
    }
  }
}

// Arthur and Vassilvitskii (2007): a box is drawn by the square of its distance from the others.
std::vector<Extent> spread_out(const std::vector<Extent>& boxes, int64_t count, Dice& dice) {
  std::vector anchors{boxes[dice.below(std::ssize(boxes))]};
  std::vector<double> running(boxes.size());
  while (std::ssize(anchors) < count) {
    double sum = 0;
    for (size_t i = 0; i < boxes.size(); ++i)
      running[i] = sum += std::pow(1 - iou(boxes[i], anchors[best_anchor(boxes[i], anchors)]), 2);
    anchors.push_back(
        boxes[std::ranges::lower_bound(running, dice.between(0, sum)) - running.begin()]);
  }
  return anchors;
}

}  // namespace

std::vector<Extent> extents_in(const std::vector<Scene>& scenes,
                               const std::vector<std::string>& classes, Size canvas) {
  std::vector<Extent> extents;
  for (const Scene& scene : scenes) {
    const Framing framing = Framing::letterbox(scene.size, canvas);
    for (const Object& object : scene.objects) {
      const Box box = framing.to_canvas(object.box);
      if (std::ranges::count(classes, object.name) > 0)
        extents.push_back({box.width(), box.height()});
    }
  }
  return extents;
}

std::vector<Extent> find_anchors(const std::vector<Extent>& boxes, int64_t count) {
  constexpr size_t kEnough = 20'000;
  Dice dice(0);
  std::vector<Extent> some = boxes.size() > kEnough ? std::vector<Extent>() : boxes;
  while (some.size() < std::min(kEnough, boxes.size()))
    some.push_back(boxes[dice.below(std::ssize(boxes))]);
  std::vector<Extent> best;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::vector<Extent> anchors = spread_out(some, count, dice);
    settle(some, anchors);
    if (best.empty() || mean_iou(some, anchors) > mean_iou(some, best)) best = anchors;
  }
  const auto to_tenths = [](double size) { return std::max(1.0, std::round(size * 10)) / 10; };
  for (Extent& anchor : best) anchor = {to_tenths(anchor.width), to_tenths(anchor.height)};
  std::ranges::stable_sort(best, {}, &Extent::area);
  return best;
}

size_t best_anchor(const Extent& box, const std::vector<Extent>& anchors) {
  return std::ranges::max_element(anchors, {},
                                  [&](const Extent& anchor) { return iou(box, anchor); }) -
         anchors.begin();
}

double mean_iou(const std::vector<Extent>& boxes, const std::vector<Extent>& anchors) {
  double sum = 0;
  for (const Extent& box : boxes) sum += iou(box, anchors[best_anchor(box, anchors)]);
  return sum / static_cast<double>(boxes.size());
}

std::string anchors_text(const std::vector<Extent>& anchors) {
  std::string text;
  for (const Extent& anchor : anchors)
    text += fmt::format("{}{},{}", text.empty() ? "" : ", ", anchor.width, anchor.height);
  return text;
}

std::vector<Extent> parse_anchors(const std::vector<std::string>& numbers) {
  std::vector<Extent> anchors(numbers.size() / 2);
  if (numbers.size() % 2 != 0) throw bad_input("--anchors: expected a width and a height for each");
  for (size_t i = 0; i < numbers.size(); ++i) {
    const std::string text = trimmed(numbers[i]);
    double& size = i % 2 == 0 ? anchors[i / 2].width : anchors[i / 2].height;
    if (*std::from_chars(text.data(), text.data() + text.size(), size).ptr != 0 || size <= 0 ||
        !std::isfinite(size))
      throw bad_input("--anchors: expected a number above 0, not {:?}", text);
  }
  return anchors;
}

}  // namespace recipes::detect
