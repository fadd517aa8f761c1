#include "detect/anchors.h"

#include <charconv>

#include "detect/preprocessing.h"

namespace recipes::detect {
namespace {

double iou(const BoxSize& a, const BoxSize& b) {
  return iou(Box{0, 0, a.width, a.height}, Box{0, 0, b.width, b.height});
}

// Runs a fixed number of Lloyd's iterations. They may not converge, because a cluster's mean does
// not exactly maximise IoU.
void run_kmeans(const std::vector<BoxSize>& boxes, std::vector<BoxSize>& anchors) {
  for (int step = 0; step < 50; ++step) {
    std::vector<BoxSize> sums(anchors.size());
    std::vector<double> counts(anchors.size());
    for (const BoxSize& box : boxes) {
      const size_t best = best_anchor(box, anchors);
      sums[best] = {sums[best].width + box.width, sums[best].height + box.height};
      ++counts[best];
    }
    for (size_t i = 0; i < anchors.size(); ++i) {
      if (counts[i] > 0) anchors[i] = {sums[i].width / counts[i], sums[i].height / counts[i]};
    }
  }
}

// Picks initial anchors by k-means++ (Arthur and Vassilvitskii, 2007). Each box is drawn with a
// probability proportional to its squared distance from the nearest anchor so far.
std::vector<BoxSize> kmeans_plus_plus(const std::vector<BoxSize>& boxes, int64_t count, Rng& rng) {
  std::vector anchors{boxes[rng.randint(std::ssize(boxes))]};
  std::vector<double> running(boxes.size());
  while (std::ssize(anchors) < count) {
    double sum = 0;
    for (size_t i = 0; i < boxes.size(); ++i)
      running[i] = sum += std::pow(1 - iou(boxes[i], anchors[best_anchor(boxes[i], anchors)]), 2);
    anchors.push_back(
        boxes[std::ranges::lower_bound(running, rng.uniform(0, sum)) - running.begin()]);
  }
  return anchors;
}

}  // namespace

std::vector<BoxSize> box_sizes_in(const std::vector<ImageRecord>& records,
                                  const std::vector<std::string>& classes, Size canvas) {
  std::vector<BoxSize> sizes;
  for (const ImageRecord& record : records) {
    const ImageTransform transform = ImageTransform::letterbox(record.size, canvas);
    for (const Object& object : record.objects) {
      const Box box = transform.to_canvas(object.box);
      if (std::ranges::count(classes, object.name) > 0)
        sizes.push_back({box.width(), box.height()});
    }
  }
  return sizes;
}

std::vector<BoxSize> find_anchors(const std::vector<BoxSize>& boxes, int64_t count) {
  constexpr size_t kMaxBoxes = 20'000;
  Rng rng(0);
  std::vector<BoxSize> some = boxes.size() > kMaxBoxes ? std::vector<BoxSize>() : boxes;
  while (some.size() < std::min(kMaxBoxes, boxes.size()))
    some.push_back(boxes[rng.randint(std::ssize(boxes))]);
  std::vector<BoxSize> best;
  for (int attempt = 0; attempt < 8; ++attempt) {
    std::vector<BoxSize> anchors = kmeans_plus_plus(some, count, rng);
    run_kmeans(some, anchors);
    if (best.empty() || mean_iou(some, anchors) > mean_iou(some, best)) best = anchors;
  }
  const auto to_tenths = [](double size) { return std::max(1.0, std::round(size * 10)) / 10; };
  for (BoxSize& anchor : best) anchor = {to_tenths(anchor.width), to_tenths(anchor.height)};
  std::ranges::stable_sort(best, {}, &BoxSize::area);
  return best;
}

size_t best_anchor(const BoxSize& box, const std::vector<BoxSize>& anchors) {
  return std::ranges::max_element(anchors, {},
                                  [&](const BoxSize& anchor) { return iou(box, anchor); }) -
         anchors.begin();
}

double mean_iou(const std::vector<BoxSize>& boxes, const std::vector<BoxSize>& anchors) {
  double sum = 0;
  for (const BoxSize& box : boxes) sum += iou(box, anchors[best_anchor(box, anchors)]);
  return sum / static_cast<double>(boxes.size());
}

std::string anchors_text(const std::vector<BoxSize>& anchors) {
  std::string text;
  for (const BoxSize& anchor : anchors)
    text += fmt::format("{}{},{}", text.empty() ? "" : ", ", anchor.width, anchor.height);
  return text;
}

std::vector<BoxSize> parse_anchors(const std::vector<std::string>& numbers) {
  std::vector<BoxSize> anchors(numbers.size() / 2);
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
