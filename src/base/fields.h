#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/json.h"

namespace abreast::engine {

// A value in one of our own JSON files, which people may write or edit. Every error names the file
// and the path to the value. The JSON must outlive it.
class Field {
 public:
  Field(const Json& value, std::string file) : value_(&value), file_(std::move(file)) {}

  // Refuses a file of a later format than `known`, and any key but these.
  void check_format(int known) const;
  const Field& with_keys(std::initializer_list<std::string_view> keys) const;

  bool has(const std::string& key) const;
  Field operator[](const std::string& key) const;
  std::vector<Field> items() const;
  std::vector<std::pair<std::string, Field>> entries() const;

  bool is_null() const;
  bool is_text() const;
  bool flag() const;
  std::string text() const;
  int64_t integer(int64_t least, int64_t most = INT32_MAX) const;
  double number() const;
  double amount() const;  // 0 or more
  double positive() const;

  Error error(const std::string& problem) const;

 private:
  Field child(const Json& value, const std::string& step) const;

  const Json* value_;
  std::string file_;
  std::string path_;
};

}  // namespace abreast::engine
