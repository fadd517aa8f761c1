#include "agent/run/checkpoint_folder.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/atomic_file.h"
#include "base/digest.h"
#include "base/text.h"

namespace abreast::engine {
namespace {

constexpr std::string_view kPrefix = "step-";
constexpr const char* kDraft = ".draft";
constexpr const char* kDiscarded = ".discarded";
constexpr const char* kManifest = "manifest.json";
constexpr const char* kState = "state.safetensors";

void check_written(const std::error_code& problem, const Path& path) {
  if (problem) throw bad_input("cannot write {}: {}", path.string(), problem.message());
}

std::string name_for(int64_t steps) {
  return fmt::format("{}{:09}", kPrefix, steps);
}

bool has_only_our_files(const Path& folder) {
  return std::ranges::all_of(std::filesystem::directory_iterator(folder), [](const auto& entry) {
    return entry.path().filename() == kManifest || entry.path().filename() == kState;
  });
}

bool has_our_manifest(const Path& folder) {
  std::string start(256, '\0');
  std::ifstream(folder / kManifest).read(start.data(), std::ssize(start));
  return start.find(R"("state_checksum":)") != std::string::npos;
}

}  // namespace

std::vector<std::pair<int64_t, Path>> CheckpointFolder::list() const {
  std::vector<std::pair<int64_t, Path>> found;
  if (std::error_code absent; !is_directory(path_, absent)) return found;
  for (const Path& path : std::filesystem::directory_iterator(path_)) {
    const std::string name = path.filename();
    if (!name.starts_with(kPrefix)) continue;
    const auto steps = parse_number<int64_t>(std::string_view(name).substr(kPrefix.size()));
    if (steps && name == name_for(*steps) && is_directory(path) &&
        (has_only_our_files(path) || has_our_manifest(path)))
      found.emplace_back(*steps, path);
  }
  std::ranges::sort(found, std::greater());
  return found;
}

bool CheckpointFolder::has_manifest() const {
  return std::ranges::any_of(list(),
                             [](const auto& each) { return has_our_manifest(each.second); });
}

CheckpointFolder::Search CheckpointFolder::search(const BackgroundTask::Tick& tick,
                                                  bool verifies) const {
  Search found;
  for (const auto& [steps, path] : list()) {
    try {
      Checkpoint checkpoint{.path = path};
      const Descriptor manifest = open_input(path / kManifest);
      checkpoint.manifest =
          read_manifest(std::string(Mapping(manifest.get()).bytes()), path / kManifest);
      if (!found.run) found.run = checkpoint.manifest.run;
      const std::string name = path / kState;
      checkpoint.state = open_input(name);
      if (verifies && digest_file(checkpoint.state.get(), name, 0, [&](Range) { tick(); }) !=
                          checkpoint.manifest.state_checksum) {
        throw bad_input("{}: its checksum is wrong", name);
      }
      found.newest_sound = std::move(checkpoint);
      break;
    } catch (const LaterFormat&) {
      throw;
    } catch (const Error& error) {
      found.damage.emplace_back(error.what());
    }
  }
  return found;
}

Descriptor CheckpointFolder::begin_staging() const {
  discard_staging();
  std::error_code problem;
  create_directories(path_ / kDraft, problem);
  check_written(problem, path_);
  Descriptor file(
      open((path_ / kDraft / kState).c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666));
  if (!file.is_open()) throw bad_input("cannot write in {}: {}", path_.string(), errno_text());
  return file;
}

void CheckpointFolder::discard_staging() const {
  std::error_code ignored;
  remove_all(path_ / kDraft, ignored);
  remove_all(path_ / kDiscarded, ignored);
  rmdir(path_.c_str());  // if it is empty
}

// The checkpoint is renamed before it is deleted, so that nobody finds half of it.
void CheckpointFolder::discard(const Path& checkpoint) const {
  std::error_code problem;
  if (has_only_our_files(checkpoint)) {
    rename(checkpoint, path_ / kDiscarded, problem);
    if (!problem) remove_all(path_ / kDiscarded, problem);
  } else {  // the user's files stay, in a folder that is no checkpoint without its manifest
    remove(checkpoint / kManifest, problem);
    if (!problem) remove(checkpoint / kState, problem);
  }
  check_written(problem, checkpoint);
}

void CheckpointFolder::commit(const Descriptor& staging_file, Manifest manifest, bool is_new_run,
                              const BackgroundTask::Tick& tick) const {
  const Path folder = path_ / kDraft;
  // This flushes a block at a time, because one long fsync could not be told from a disk that has
  // hung.
  const auto flush = [&](Range block) {
    constexpr unsigned kStartAndWait = SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (sync_file_range(staging_file.get(), block.begin, block.size(), kStartAndWait) != 0 &&
        (errno == EIO || errno == ENOSPC || errno == EDQUOT)) {
      check_written({errno, std::generic_category()}, folder / kState);
    }
    tick();
  };
  manifest.state_checksum = digest_file(staging_file.get(), (folder / kState).string(), 0, flush);
  if (fsync(staging_file.get()) != 0)
    check_written({errno, std::generic_category()}, folder / kState);
  write_file(folder / kManifest, manifest_text(manifest));

  for (const auto& [steps, path] : list()) {
    if (is_new_run || steps >= manifest.position.steps) discard(path);
  }
  const Path target = path_ / name_for(manifest.position.steps);
  std::error_code problem;
  if (is_directory(target)) {  // which holds a user's files; the manifest completes it
    for (const char* name : {kState, kManifest}) {
      if (exists(target / name)) problem = std::make_error_code(std::errc::file_exists);
    }
    if (!problem) rename(folder / kState, target / kState, problem);
    if (!problem) rename(folder / kManifest, target / kManifest, problem);
    sync_folder(target);
  } else {
    rename(folder, target, problem);
  }
  check_written(problem, target);
  sync_folder(path_);
  sync_folder(path_.parent_path());
  const auto all = list();
  for (size_t i = kKept; i < all.size(); ++i) discard(all[i].second);
}

void CheckpointFolder::add(const Checkpoint& checkpoint, bool is_new_run,
                           const BackgroundTask::Tick& tick) const {
  constexpr size_t kBlockBytes = 4 << 20;
  const Descriptor staging_file = begin_staging();
  const Mapping state(checkpoint.state.get());
  for (size_t done = 0; done < state.bytes().size(); done += kBlockBytes, tick())
    write_at(staging_file.get(), done, state.bytes().substr(done, kBlockBytes), "its tensors");
  commit(staging_file, checkpoint.manifest, is_new_run, tick);
}

}  // namespace abreast::engine
