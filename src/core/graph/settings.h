#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"
#include "base/shape.h"

namespace abreast::engine {

// The options of one layer, initializer, loss, metric or optimizer, under Keras' names. It notes
// which were read, so that finish() can refuse the rest: an option is never silently ignored.
// A null option counts as absent.
class Settings {
 public:
  // `object` is a name, or {"class_name": ..., "config": {...}} as Keras serialises things.
  // `role` says what it is for in errors: "layer", "optimizer".
  Settings(const Json& object, std::string_view role);
  static Settings parse(std::string_view json, std::string_view role);
  static std::vector<Settings> list(const Json& objects, std::string_view role);

  // As the user wrote it, and in lower case without underscores: "GlorotUniform" and
  // "glorot_uniform" are one kind.
  const std::string& class_name() const { return class_name_; }
  std::string kind() const;

  // "layer 'dense_1' (Dense)"
  const std::string& owner() const { return owner_; }

  bool has(const std::string& key) const;
  // For the few options where null is not the default.
  bool is_null(const std::string& key) const;
  bool flag(const std::string& key, bool fallback);
  int64_t integer(const std::string& key, std::optional<int64_t> fallback = {});
  int64_t positive(const std::string& key);
  double number(const std::string& key, std::optional<double> fallback = {});
  double fraction(const std::string& key, std::optional<double> fallback = {});  // in [0, 1)
  std::string text(const std::string& key, const std::string& fallback);
  struct Numbers {
    Shape shape;
    std::vector<double> values;
  };
  // A number, or nested lists of them; no values if absent.
  Numbers numbers(const std::string& key);
  // Whole numbers, alone or in nested lists; empty if absent. In a list, null is kAnySize.
  Shape sizes(const std::string& key);
  Settings nested(const std::string& key, const std::string& fallback);
  // For what has no other form. Null if absent.
  const Json* raw(const std::string& key) { return take(key); }

  // Refuses any value but these, which are given as JSON.
  void allow_only(const std::string& key, std::initializer_list<std::string_view> values);
  // For options that cannot change a result.
  void skip(std::initializer_list<const char*> keys);
  Error unsupported(const std::string& key) const;
  void finish() const;

  // Its kind and its plain options, without its name.
  std::string recipe() const;

  // The object again, with one option replaced. It must be given by class name.
  Json with(const std::string& key, const Json& value) const;

 private:
  const Json* take(const std::string& key, bool required = false);
  Error malformed(const std::string& key, std::string_view expected) const;

  std::string class_name_;
  std::string owner_;
  std::shared_ptr<const Json> options_;
  std::set<std::string> read_;
};

// The list or number inside one of Keras' wrappers for tuples and arrays, or else `value` itself.
const Json& unwrapped(const Json& value);

// The text under a key, or "" if there is none or this is no object.
std::string text_field(const Json& object, const char* key);

// Whether a serialised class or function is a user's own. It may share a name with one of Keras'.
bool is_custom(const Json& object);

}  // namespace abreast::engine
