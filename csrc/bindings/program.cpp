// Programs, and the layers that they are made of.
#include "program.h"

#include "bindings/bindings.h"

namespace headlong {
namespace {

using Steps = nb::ndarray<const std::int32_t, nb::shape<-1, 4>, nb::c_contig, nb::device::cpu>;
using WalkFields = std::tuple<Steps, Indices, int>;

Walks walks_of(const WalkFields& fields) {
  const auto& [steps, starts, forks] = fields;
  Walks walks{{}, starts, forks};
  for (int at = 0; at < extent(steps, 0); ++at) {
    walks.steps.push_back({steps(at, 0), steps(at, 1), steps(at, 2), steps(at, 3)});
  }
  return walks;
}

nb::dict run(Program& program, std::vector<SegmentFields> fields,
             const std::optional<Floats>& given, const std::optional<WalkFields>& walked) {
  const Vectors vectors = vectors_of(given);
  std::vector<Segment> segments;
  segments.reserve(fields.size());
  for (SegmentFields& one : fields) segments.push_back(segment_of(one));
  const Walks walks = walked ? walks_of(*walked) : Walks{};
  Outputs outputs = exclusively(
      program.engine(), [&] { return program.run(segments, vectors, walked ? &walks : nullptr); });
  nb::dict arrays;
  for (auto& [name, output] : outputs) {
    const std::size_t rows = output.values.size() / output.width;
    arrays[name.c_str()] = to_array(std::move(output.values), {rows, output.width});
  }
  return arrays;
}

void bind_recurrent_layers(nb::module_& module) {
  nb::class_<Convolution>(module, "NativeConvolution")
      .def("__init__", [](Convolution* self, int layer, int taps, const Floats& weights,
                          const Floats& bias, Activation activation) {
        new (self) Convolution{layer, taps, to_vector(weights), to_vector(bias), activation};
      });
  nb::class_<Scan>(module, "NativeScan")
      .def("__init__", [](Scan* self, int layer, int key_heads, int key_size, int value_size,
                          const Floats& rates, const Floats& time_step_bias, const Floats& skip,
                          bool delta, bool tiled) {
        new (self) Scan{layer,
                        key_heads,
                        key_size,
                        value_size,
                        to_vector(rates),
                        to_vector(time_step_bias),
                        to_vector(skip),
                        delta,
                        tiled};
      });
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Attender>(module, "Attender")
      .def(
          "__init__",
          [](Attender* self, int layer, int heads, float scale, int window, bool cross,
             const Floats& bias, int ahead, float softcap, const std::vector<float>& sinks) {
            new (self) Attender{layer,           heads, scale,   window, cross,
                                to_vector(bias), ahead, softcap, sinks};
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg("softcap") = 0.0F, nb::arg("sinks") = std::vector<float>());
  nb::class_<Columns>(module, "NativeColumns").def(nb::init<int, int, int>());
  nb::class_<Experts>(module, "NativeExperts").def(nb::init<Projection, int, int, bool>());
  bind_recurrent_layers(module);
  nb::class_<Program>(module, "NativeProgram")
      .def(nb::init<std::shared_ptr<KVCache>>())
      .def("add_buffer", exclusive(&Program::add_buffer))
      .def("add_embed", exclusive(&Program::add_embed), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("takes_vectors") = true)
      .def("add_load", exclusive(&Program::add_load))
      .def("add_positions", exclusive(&Program::add_positions))
      .def("add_normalise", exclusive(&Program::add_normalise))
      .def("add_linear", exclusive(&Program::add_linear))
      .def("add_multiply", exclusive(&Program::add_multiply), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::arg())
      .def("add_scale_by_position", exclusive(&Program::add_scale_by_position))
      .def("add_prune", exclusive(&Program::add_prune))
      .def("add_route", exclusive(&Program::add_route))
      .def("add_experts", exclusive(&Program::add_experts))
      .def("add_convolve_block", exclusive(&Program::add_convolve_block))
      .def("add_convolve", exclusive(&Program::add_convolve))
      .def("add_scan", exclusive(&Program::add_scan), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg().none(), nb::arg())
      .def("add_rope_table", exclusive(&Program::add_rope_table), nb::arg(), nb::arg(),
           nb::arg("scale") = 1.0F)
      .def("add_rope", exclusive(&Program::add_rope))
      .def("add_store", exclusive(&Program::add_store))
      .def("add_attend", exclusive(&Program::add_attend), nb::arg(), nb::arg(), nb::arg(),
           nb::arg("weights") = nb::none())
      .def("add_keep_outputs", exclusive(&Program::add_keep_outputs))
      .def("add_output", exclusive(&Program::add_output), nb::arg(), nb::arg(),
           nb::arg("every_row") = false)
      .def("run", run, nb::arg(), nb::arg("vectors") = nb::none(), nb::arg("walks") = nb::none());
}

}  // namespace headlong
