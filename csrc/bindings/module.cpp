// The Python face of the engine. headlong/core/_native.pyi states its types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "head.h"
#include "program.h"

namespace nb = nanobind;

namespace headlong {
namespace {

using Weights = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Floats = nb::ndarray<const float, nb::c_contig, nb::device::cpu>;
using NewFloats = nb::ndarray<nb::numpy, float>;
using SegmentFields =
    std::tuple<Indices, Indices, Indices, Indices, Indices, std::vector<Indices>, Indices, int>;

// Once the interpreter is exiting, Python ends a daemon thread that asks for its lock by unwinding
// the stack. That would abort the process in the frames above, so such a thread sleeps here.
[[gnu::noinline]] void retake_interpreter(PyThreadState* state) {
  const auto sleep_for_good = [](const PyThreadState* /*state*/) {
    while (true) pause();
  };
  std::unique_ptr<PyThreadState, decltype(sleep_for_good)> if_unwound(state);
  PyEval_RestoreThread(state);
  [[maybe_unused]] const PyThreadState* retaken = if_unwound.release();
}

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

std::vector<float> to_vector(const Floats& array) {
  return {array.data(), array.data() + array.size()};
}

NewFloats to_array(std::vector<float> values, std::initializer_list<std::size_t> shape) {
  auto kept = std::make_unique<std::vector<float>>(std::move(values));
  const nb::capsule owner(
      kept.get(), [](void* vector) noexcept { delete static_cast<std::vector<float>*>(vector); });
  return {kept.release()->data(), shape, owner};
}

// numpy has no bfloat16, so its bits arrive as uint16.
Storage storage_of(const Weights& weights) {
  constexpr nb::dlpack::dtype kFloat16{static_cast<std::uint8_t>(nb::dlpack::dtype_code::Float), 16,
                                       1};
  if (weights.dtype() == nb::dtype<float>()) return Storage::kFloat32;
  if (weights.dtype() == nb::dtype<std::uint16_t>()) return Storage::kBFloat16;
  require(weights.dtype() == kFloat16, "weights must be float32, float16, or bfloat16 as uint16");
  return Storage::kFloat16;
}

Matrix pack(Engine& engine, const std::vector<Weights>& arrays, bool gated, Precision precision,
            const std::optional<Floats>& smoothing) {
  std::vector<MatrixPart> parts;
  parts.reserve(arrays.size());
  for (const Weights& array : arrays) {
    parts.push_back({static_cast<const std::byte*>(array.data()), extent(array, 0),
                     extent(array, 1), storage_of(array)});
  }
  const Quantization quantization{precision,
                                  smoothing ? to_vector(*smoothing) : std::vector<float>()};
  return exclusively(engine, [&] { return Matrix(engine, parts, gated, quantization); });
}

Matrix quantize(Engine& engine, const Matrix& source, Precision precision,
                const Floats& smoothing) {
  const Quantization quantization{precision, to_vector(smoothing)};
  return exclusively(engine, [&] { return Matrix(engine, source, quantization); });
}

nb::dict run(Program& program, std::vector<SegmentFields> fields,
             const std::optional<Floats>& given) {
  require(!given || given->ndim() == 2, "the vectors must be a matrix");
  const Vectors vectors =
      given ? Vectors{given->data(), extent(*given, 0), extent(*given, 1)} : Vectors{};
  std::vector<Segment> segments;
  segments.reserve(fields.size());
  for (SegmentFields& one : fields) {
    segments.push_back(
        std::apply([](auto&... field) { return Segment{std::move(field)...}; }, one));
  }
  Outputs outputs = exclusively(program.engine(), [&] { return program.run(segments, vectors); });
  nb::dict arrays;
  for (auto& [name, output] : outputs) {
    const std::size_t rows = output.values.size() / output.width;
    arrays[name.c_str()] = to_array(std::move(output.values), {rows, output.width});
  }
  return arrays;
}

void bind_weights(nb::module_& module) {
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("relu", Activation::kRelu)
      .value("silu", Activation::kSilu)
      .value("gelu", Activation::kGelu)
      .value("gelu_tanh", Activation::kGeluTanh);
  nb::enum_<Precision>(module, "Precision")
      .value("full", Precision::kFull)
      .value("bfloat16", Precision::kBFloat16)
      .value("int8", Precision::kInt8)
      .value("int4", Precision::kInt4);
  nb::class_<Matrix>(module, "Matrix")
      .def_prop_ro("bytes", &Matrix::bytes)
      .def_prop_ro("exact", &Matrix::exact)
      .def_prop_ro("rows", &Matrix::rows)
      .def_prop_ro("inputs", &Matrix::inputs)
      .def("select", &Matrix::select, nb::arg(), nb::arg().none())
      .def("read", [](const Matrix& matrix, const std::vector<int>& rows) {
        return to_array(matrix.read(rows),
                        {rows.size(), static_cast<std::size_t>(matrix.inputs())});
      });
  nb::class_<Norm>(module, "NativeNorm")
      .def("__init__", [](Norm* self, const Floats& weight, const Floats& bias, float epsilon) {
        new (self) Norm(to_vector(weight), to_vector(bias), epsilon);
      });
  nb::class_<Projection>(module, "NativeProjection")
      .def(
          "__init__",
          [](Projection* self, const Matrix& matrix, std::optional<Norm> norm,
             const std::optional<Floats>& bias, Activation activation) {
            new (self)
                Projection(matrix, std::move(norm),
                           bias ? std::optional(to_vector(*bias)) : std::nullopt, activation);
          },
          nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg());
}

void bind_program(nb::module_& module) {
  nb::class_<KVCache>(module, "KVCache")
      .def(nb::init<std::shared_ptr<Engine>, int, int, int>())
      .def_prop_ro("slot_bytes", &KVCache::slot_bytes)
      .def("read", [](const KVCache& cache, int layer, const std::vector<int>& slots) {
        return to_array(exclusively(*cache.engine(), [&] { return cache.read(layer, slots); }),
                        {slots.size(), 2, static_cast<std::size_t>(cache.heads()),
                         static_cast<std::size_t>(cache.head_size())});
      });
  nb::class_<Attender>(module, "Attender")
      .def("__init__", [](Attender* self, int layer, int heads, float scale, int window, bool cross,
                          const Floats& bias, int ahead) {
        new (self) Attender{layer, heads, scale, window, cross, to_vector(bias), ahead};
      });
  nb::class_<Program>(module, "NativeProgram")
      .def(nb::init<std::shared_ptr<KVCache>>())
      .def("add_buffer", exclusive(&Program::add_buffer))
      .def("add_embed", exclusive(&Program::add_embed))
      .def("add_load", exclusive(&Program::add_load))
      .def("add_positions", exclusive(&Program::add_positions))
      .def("add_normalise", exclusive(&Program::add_normalise))
      .def("add_linear", exclusive(&Program::add_linear))
      .def("add_rope_table", exclusive(&Program::add_rope_table))
      .def("add_rope", exclusive(&Program::add_rope))
      .def("add_store", exclusive(&Program::add_store))
      .def("add_attend", exclusive(&Program::add_attend), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("weights") = nb::none())
      .def("add_keep_outputs", exclusive(&Program::add_keep_outputs))
      .def("add_output", exclusive(&Program::add_output))
      .def("run", run, nb::arg(), nb::arg("vectors") = nb::none());
}

void bind_head(nb::module_& module) {
  nb::class_<LMHeadKernel>(module, "LMHeadKernel")
      .def(nb::init<std::shared_ptr<Engine>, Projection>())
      .def("project",
           [](LMHeadKernel& head, const Floats& hidden) {
             require(hidden.ndim() == 2, "hidden states must be a matrix");
             return exclusively(head.engine(), [&] {
               return head.project(hidden.data(), extent(hidden, 0), extent(hidden, 1));
             });
           })
      .def("logits",
           [](const LMHeadKernel& head, int row) {
             std::vector<float> logits =
                 exclusively(head.engine(), [&] { return head.logits(row); });
             const std::size_t count = logits.size();
             return to_array(std::move(logits), {count});
           })
      .def("logits_of",
           [](LMHeadKernel& head, const Floats& hidden, int row, const std::vector<int>& tokens) {
             require(hidden.ndim() == 2, "hidden states must be a matrix");
             const int width = extent(hidden, 1);
             const std::ptrdiff_t index = within(row, 0, extent(hidden, 0) - 1, "the row");
             return exclusively(head.engine(), [&] {
               return head.logits_of(hidden.data() + index * width, width, tokens);
             });
           })
      .def("top",
           [](const LMHeadKernel& head, int row, int count) {
             return exclusively(head.engine(), [&] { return head.top(row, count); });
           })
      .def("log_sum_exp", [](const LMHeadKernel& head, int row) {
        return exclusively(head.engine(), [&] { return head.log_sum_exp(row); });
      });
}

void bind(nb::module_& module) {
  // A model that lives until the interpreter exits is not a leak worth a warning.
  nb::set_leak_warnings(false);
  module.def("kernel_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : runnable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  module.attr("MAX_SIZE") = kMaxSize;
  module.attr("MAX_THREADS") = kMaxThreads;
  bind_weights(module);
  nb::class_<Engine>(module, "Engine")
      .def(nb::init<const std::string&, int>())
      .def("pack", pack, nb::arg(), nb::arg(), nb::arg("precision") = Precision::kFull,
           nb::arg("smoothing") = nb::none())
      .def("quantize", quantize);
  bind_program(module);
  bind_head(module);
}

}  // namespace
}  // namespace headlong

NB_MODULE(_native, module) { headlong::bind(module); }
