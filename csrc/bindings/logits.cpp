// The LM head, the logits processors, the sampler, the beam step and the draft loop, for Python.
#include <bit>
#include <numeric>

#include "beam.h"
#include "bindings/bindings.h"
#include "draft_loop.h"

namespace headlong {
namespace {

using Logits = nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Ids = nb::ndarray<const std::int32_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using DraftingFields =
    std::tuple<SegmentFields, Indices, Indices, const Sampler*, const Processors*, DraftTree*>;

// Comparing is exact, so every kernel set gives the same answers.
LogitRow row_of(const Logits& logits) {
  return {portable::kKernels.logits, logits.data(), extent(logits, 0)};
}

template <class Call>
auto with_hidden(LMHeadKernel& head, const Floats& hidden, const Call& call) {
  require(hidden.ndim() == 2, "hidden states must be a matrix");
  return exclusively(head.engine(),
                     [&] { return call(hidden.data(), extent(hidden, 0), extent(hidden, 1)); });
}

template <auto Method>
auto row_as_array(LMHeadKernel& head, int row) {
  return to_array(exclusively(head.engine(), [&] { return (head.*Method)(row); }));
}

// For a kernel: three words for each edit. Those of one token lie together, in their order.
auto edits_by_token(const Processors& processors, const Indices& answer) {
  require(!processors.timestamps, "the rules for timestamps are no list of edits");
  const LogitEdits edits = processors.edits(answer);
  Indices order(edits.list.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int at) { return std::pair(edits.list[at].token, at); });
  Indices words;
  for (const int at : order) {
    const auto& [token, kind, amount] = edits.list[at];
    words.insert(words.end(),
                 {token, static_cast<int>(kind), std::bit_cast<int>(static_cast<float>(amount))});
  }
  return std::pair(edits.bans_all, to_array(std::move(words)));
}

Top apply_to_top(const Processors& processors, Top top, const Indices& answer) {
  const LogitEdits edits = processors.edits(answer);
  for (auto& [token, logit] : top) logit = edits.apply(token, logit);
  std::erase_if(top, [](const auto& token) { return !std::isfinite(token.second); });
  std::ranges::sort(top, kRanksHigher);
  return top;
}

// The trees are copied, so that no other thread can meet one while it grows.
std::vector<Indices> grow(DraftLoop& loop, std::vector<DraftingFields> fields,
                          const std::optional<Floats>& given) {
  const Vectors vectors = vectors_of(given);
  std::vector<Drafting> batch;
  for (auto& [root, slots, answer, sampler, processors, tree] : fields) {
    require(sampler != nullptr && processors != nullptr && tree != nullptr,
            "a tree, a sampler and processors are needed");
    batch.push_back(
        {segment_of(root), std::move(slots), std::move(answer), sampler, processors, *tree, {}});
  }
  exclusively(loop.engine(), [&] { loop.grow(batch, vectors); });
  std::vector<Indices> rows;
  for (std::size_t at = 0; at < batch.size(); ++at) {
    *std::get<DraftTree*>(fields[at]) = std::move(batch[at].tree);
    rows.push_back(std::move(batch[at].rows));
  }
  return rows;
}

}  // namespace

void bind_sampling(nb::module_& module) {
  using Editable = nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  nb::class_<TimestampRules>(module, "TimestampRules")
      .def("__init__",
           [](TimestampRules* self, int end_token, int first, int initial_count) {
             within(first, 2, kMaxSize, "the first timestamp");
             new (self) TimestampRules{within(end_token, 0, first - 2, "the end token"), first,
                                       within(initial_count, 1, kMaxSize, "the count")};
           })
      .def_ro("first", &TimestampRules::first);
  nb::class_<Processors>(module, "LogitsProcessors")
      .def(nb::init<Indices, Indices, std::vector<std::pair<int, double>>, double, double, double,
                    double, int, int, std::vector<Indices>, Indices, int, int, Indices, Indices,
                    Indices, Indices, std::optional<TimestampRules>>(),
           nb::kw_only(), nb::arg("prompt"), nb::arg("input"), nb::arg("logit_bias"),
           nb::arg("encoder_repetition_penalty"), nb::arg("repetition_penalty"),
           nb::arg("presence_penalty"), nb::arg("frequency_penalty"),
           nb::arg("no_repeat_ngram_size"), nb::arg("encoder_no_repeat_ngram_size"),
           nb::arg("bad_words_ids"), nb::arg("eos_token_id"), nb::arg("min_new_tokens"),
           nb::arg("max_new_tokens"), nb::arg("forced_bos_token_id"),
           nb::arg("forced_eos_token_id"), nb::arg("suppress_tokens"),
           nb::arg("begin_suppress_tokens") = Indices{}, nb::arg("timestamps").none() = nb::none())
      .def_ro("timestamps", &Processors::timestamps)
      .def("act", &Processors::act)
      .def("only_bans", &Processors::only_bans)
      .def("edits", edits_by_token)
      .def("apply_to_top", apply_to_top)
      .def(
          "apply",
          [](const Processors& processors, const Editable& logits, const Indices& answer) {
            processors.edits(answer).apply_with_timestamps(logits.data(), extent(logits, 0));
          },
          nb::arg().noconvert(), nb::arg());
  module.def("beam_step", beam_step);
  module.def("top_of", [](const Logits& logits, int count) { return row_of(logits).top(count); });
  nb::class_<Sampler>(module, "NativeSampler")
      .def("__init__",
           [](Sampler* self, double temperature, int top_k, double top_p, double min_p,
              std::uint64_t seed) {
             require(temperature >= 0 && std::isfinite(temperature) && top_p >= 0 && min_p >= 0 &&
                         min_p <= 1,
                     "the sampler's options are out of range");
             new (self) Sampler{temperature, std::clamp(top_k, 0, kMaxSize), top_p, min_p, seed};
           })
      .def("sample",
           [](const Sampler& sampler, const Logits& logits, int position) {
             LogitRow row = row_of(logits);
             return sampler.sample(row, position);
           })
      .def("candidates",
           [](const Sampler& sampler, const Logits& logits) {
             LogitRow row = row_of(logits);
             std::vector<std::intptr_t> tokens;
             std::vector<double> logprobs;
             for (const auto& [token, logprob] : sampler.candidates(row)) {
               tokens.push_back(token);
               logprobs.push_back(logprob);
             }
             return std::pair(to_array(std::move(tokens)), to_array(std::move(logprobs)));
           })
      .def_prop_ro("settings",
                   [](const Sampler& self) {
                     return std::tuple(self.temperature, self.top_k, self.top_p, self.min_p,
                                       self.seed);
                   })
      .def("drafted_from", &Sampler::drafted_from)
      .def("with_noise", &Sampler::with_noise);
}

void bind_head(nb::module_& module) {
  nb::class_<LMHeadKernel>(module, "LMHeadKernel")
      .def(nb::init<std::shared_ptr<Engine>, Projection>())
      .def(
          "allow_screening",
          [](LMHeadKernel& head, std::optional<Norm> norm, const std::optional<Floats>& bias) {
            head.allow_screening(std::move(norm),
                                 bias ? std::optional(to_vector(*bias)) : std::nullopt);
          },
          nb::arg().none(), nb::arg().none())
      .def("prepare",
           [](LMHeadKernel& head, const Floats& hidden) {
             return with_hidden(head, hidden, [&](auto... rows) { return head.prepare(rows...); });
           })
      .def("logits_of",
           [](LMHeadKernel& head, const Floats& hidden, int row, const Indices& tokens) {
             return with_hidden(head, hidden, [&](const float* data, int rows, int width) {
               const std::ptrdiff_t index = within(row, 0, rows - 1, "the row");
               return head.logits_of(data + index * width, width, tokens);
             });
           })
      .def("best", exclusive(&LMHeadKernel::best))
      .def("top", exclusive(&LMHeadKernel::top))
      .def("rough_top", exclusive(&LMHeadKernel::rough_top))
      .def("sample", exclusive(&LMHeadKernel::sample))
      .def("log_sum_exp", exclusive(&LMHeadKernel::log_sum_exp))
      .def("logits", row_as_array<&LMHeadKernel::logits>)
      .def("rough_logits", row_as_array<&LMHeadKernel::rough_logits>)
      .def("upper_bounds", row_as_array<&LMHeadKernel::upper_bounds>);
}

void bind_drafting(nb::module_& module) {
  using CostTerms = std::pair<std::vector<double>, double>;
  nb::class_<DraftTree>(module, "DraftTree")
      .def(
          "__init__",
          [](DraftTree* self, std::vector<double> margins, std::vector<double> rates,
             Indices end_tokens, int max_depth, double saving, CostTerms drafting,
             CostTerms verifying, bool by_probability) {
            new (self) DraftTree({std::move(margins),
                                  std::move(rates),
                                  std::move(end_tokens),
                                  max_depth,
                                  saving,
                                  {std::move(drafting.first), drafting.second},
                                  {std::move(verifying.first), verifying.second},
                                  by_probability});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg("by_probability") = false)
      .def_ro_static("OPTIONS", &DraftTree::kOptions)
      .def_ro_static("RANKS", &DraftTree::kRanks)
      .def("__len__", &DraftTree::size)
      .def("clear", &DraftTree::clear)
      .def("token", &DraftTree::token)
      .def("parent", &DraftTree::parent)
      .def("next_to_expand", &DraftTree::next_to_expand)
      .def("expand", &DraftTree::expand)
      .def("add", &DraftTree::add)
      .def("chance", &DraftTree::chance)
      .def("pays_to_expand", &DraftTree::pays_to_expand)
      .def("chances", &DraftTree::chances)
      .def("likeliest",
           [](const DraftTree& tree, int count) {
             auto [nodes, tokens, parents, probabilities] = tree.likeliest(count);
             return std::tuple(nodes, tokens, parents, probabilities);
           })
      .def("follow", &DraftTree::follow);
  nb::class_<DraftLoop>(module, "DraftLoop")
      .def(
          "__init__",
          [](DraftLoop* self, std::shared_ptr<Program> program, std::shared_ptr<LMHeadKernel> head,
             const Ids& shortlist, std::shared_ptr<LMHeadKernel> original,
             std::shared_ptr<Program> first) {
            new (self) DraftLoop(std::move(program), std::move(head),
                                 {shortlist.data(), shortlist.data() + shortlist.size()},
                                 std::move(original), std::move(first));
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg("first").none() = nb::none())
      .def("grow", grow, nb::arg(), nb::arg("vectors") = nb::none());
}

}  // namespace headlong
