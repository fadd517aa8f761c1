#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

// The tensors in a boxed argument, which may be one tensor, a list of them, or neither.
namespace abreast::engine::sharding {

inline bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

inline bool is_tensor_list(const c10::IValue& value) {
  return value.isList() && std::ranges::any_of(value.toListRef(), &c10::IValue::isTensor);
}

template <typename Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (is_tensor_list(value)) {
    for (const c10::IValue& item : value.toListRef()) visit_tensors(item, visit);
  }
}

// The caller's list is left as it was.
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!is_tensor_list(value)) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

}  // namespace abreast::engine::sharding
