// What the bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "engine.h"
#include "pass.h"

namespace nb = nanobind;

namespace headlong {

using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using SegmentFields =
    std::tuple<Indices, Indices, Indices, SlotTable, Indices, std::vector<Indices>, SlotTable, int>;

void bind_cache(nb::module_& module);
void bind_program(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_head(nb::module_& module);
void bind_drafting(nb::module_& module);

void retake_interpreter(PyThreadState* state);

// Runs `call` with the engine to itself, while other Python threads go on.
template <class Call>
auto exclusively(Engine& engine, const Call& call) {
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> released(PyEval_SaveThread(),
                                                                          retake_interpreter);
  const std::scoped_lock lock(engine.mutex);
  return call();
}

template <class Owner, class Result, class... Arguments>
auto exclusive(Result (Owner::*method)(Arguments...)) {
  return [method](Owner& owner, Arguments... arguments) {
    return exclusively(owner.engine(), [&] { return (owner.*method)(arguments...); });
  };
}

template <class Array>
int extent(const Array& array, std::size_t axis) {
  return within(static_cast<std::int64_t>(array.shape(axis)), 0, kMaxSize, "an array's extent");
}

inline std::vector<float> to_vector(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

template <class T>
nb::ndarray<nb::numpy, T> to_array(std::vector<T> values,
                                   std::initializer_list<std::size_t> shape) {
  auto kept = std::make_unique<std::vector<T>>(std::move(values));
  const nb::capsule owner(
      kept.get(), [](void* vector) noexcept { delete static_cast<std::vector<T>*>(vector); });
  return {kept.release()->data(), shape, owner};
}

template <class T>
nb::ndarray<nb::numpy, T> to_array(std::vector<T> values) {
  const std::size_t count = values.size();
  return to_array(std::move(values), {count});
}

inline Vectors vectors_of(const std::optional<Floats>& given) {
  require(!given || given->ndim() == 2, "the vectors must be a matrix");
  return given ? Vectors{given->data(), extent(*given, 0), extent(*given, 1)} : Vectors{};
}

inline Segment segment_of(SegmentFields& fields) {
  return std::apply([](auto&... field) { return Segment{std::move(field)...}; }, fields);
}

}  // namespace headlong
