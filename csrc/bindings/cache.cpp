// The KV cache, and what a sequence keeps of its distant keys.
#include "bindings/bindings.h"
#include "block_selection.h"
#include "compressed_kv.h"

namespace headlong {

void bind_cache(nb::module_& module) {
  nb::enum_<RowFormat>(module, "CacheFormat")
      .value("full", RowFormat::kFloat32)
      .value("bfloat16", RowFormat::kBFloat16)
      .value("int8", RowFormat::kInt8);
  nb::class_<KVCache>(module, "KVCache")
      .def(
          "__init__",
          [](KVCache* self, std::shared_ptr<Engine> engine, const KVCache::Shapes& shapes,
             const Indices& states, const Indices& records, RowFormat format, bool rounded,
             const Indices& sliding) {
            new (self)
                KVCache(std::move(engine), shapes, states, records, {format, rounded, sliding});
          },
          nb::arg(), nb::arg(), nb::arg("state_floats") = Indices(),
          nb::arg("record_floats") = Indices(), nb::arg("format") = RowFormat::kFloat32,
          nb::arg("rounded") = false, nb::arg("sliding") = Indices())
      .def(nb::init<std::shared_ptr<KVCache>, const KVCache::Shapes&>())
      .def_prop_ro("slot_bytes", &KVCache::slot_bytes)
      .def_prop_ro("bytes",
                   [](const KVCache& cache) {
                     return exclusively(*cache.engine(), [&] { return cache.bytes(); });
                   })
      .def("forget",
           [](KVCache& cache, const Indices& slots) {
             exclusively(*cache.engine(), [&] { cache.forget(slots); });
           })
      .def("read", [](const KVCache& cache, int layer, const Indices& slots) {
        return to_array(exclusively(*cache.engine(), [&] { return cache.read(layer, slots); }),
                        {slots.size(), 2, static_cast<std::size_t>(cache.heads(layer)),
                         static_cast<std::size_t>(cache.head_size(layer))});
      });
  module.attr("SUMMARY_KEYS") = kSummaryKeys;
  nb::class_<DistantKeys>(module, "DistantKeys")
      .def_prop_ro("count", &DistantKeys::count)
      .def_prop_ro("replaced", &DistantKeys::replaced);
  nb::class_<BlockSelection, DistantKeys>(module, "BlockSelection")
      .def(nb::init<std::shared_ptr<KVCache>, int, int, bool>())
      .def_prop_ro("bytes", &BlockSelection::bytes)
      .def("cover", exclusive(&BlockSelection::cover))
      .def("set_mode", exclusive(&BlockSelection::set_mode), nb::arg("chooses"), nb::arg("sparse"));
  nb::class_<CompressedKV, DistantKeys>(module, "CompressedKV")
      .def(nb::init<std::shared_ptr<KVCache>, int, int, const std::vector<std::vector<Indices>>&>())
      .def_prop_ro("bytes", &CompressedKV::bytes)
      .def("append", exclusive(&CompressedKV::append))
      .def("weigh", exclusive(&CompressedKV::weigh))
      .def("keep_heaviest", exclusive(&CompressedKV::keep_heaviest));
}

}  // namespace headlong
