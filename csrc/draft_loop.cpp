#include "draft_loop.h"

#include <algorithm>
#include <map>
#include <utility>

namespace headlong {
namespace {

// The quantized head seldom ranks a token lower than the original does by more places than this.
constexpr int kExtraCandidates = 2;

// The rows of one sequence's tree, pass by pass.
class TreeRows {
 public:
  explicit TreeRows(const Drafting& drafting)
      : drafting_(drafting),
        layout_(drafting.root.table.size()),
        skipped_(drafting.root.positions.back() + 1 - drafting.root.table.size()) {}

  [[nodiscard]] const Indices& nodes() const { return nodes_; }

  // Replaces the rows of `segment` with those of the nodes that are to be expanded next.
  void advance(Segment& segment) {
    const DraftTree& tree = drafting_.tree;
    const int first = size_of(layout_.positions);
    nodes_ = tree.next_to_expand(size_of(drafting_.slots) - first);
    segment.tokens.clear();
    for (const int node : nodes_) {
      rows_[node] = size_of(layout_.positions);
      layout_.add(rows_.at(tree.parent(node)));
      segment.tokens.push_back(tree.token(node));
    }
    segment.outputs = size_of(nodes_);
    const auto take = [&](auto& to, const auto& from) {
      to.assign(from.begin() + first, from.begin() + first + segment.outputs);
    };
    take(segment.slots, drafting_.slots);
    take(segment.positions, layout_.positions);
    for (int& position : segment.positions) position += skipped_;
    take(segment.prefixes, layout_.prefixes);
    take(segment.extras, layout_.extras);
    segment.table = segment.table.extended(segment.slots);
  }

  void keep_feedback(int node, const float* values, std::size_t width) {
    feedback_[node].assign(values, values + width);
  }

  // For the rows that `advance` last gave.
  void append_vectors(std::vector<float>& vectors) {
    for (const int node : nodes_) {
      const std::vector<float>& values = feedback_[drafting_.tree.parent(node)];
      vectors.insert(vectors.end(), values.begin(), values.end());
    }
  }

  [[nodiscard]] Indices answer_after(int node) const {
    Indices answer = drafting_.answer;
    const std::ptrdiff_t length = std::ssize(answer);
    for (; node != DraftTree::kRoot; node = drafting_.tree.parent(node)) {
      answer.insert(answer.begin() + length, drafting_.tree.token(node));
    }
    return answer;
  }

 private:
  const Drafting& drafting_;
  TreeLayout layout_;
  // The positions for which the table has no entry.
  int skipped_;
  std::map<int, std::vector<float>> feedback_;
  Indices nodes_{DraftTree::kRoot};
  // Each expanded node's row in the layout.
  std::map<int, int> rows_{{DraftTree::kRoot, -1}};
};

}  // namespace

DraftLoop::DraftLoop(std::shared_ptr<Program> program, std::shared_ptr<LMHeadKernel> head,
                     Indices shortlist, std::shared_ptr<LMHeadKernel> original,
                     std::shared_ptr<Program> first)
    : program_(std::move(program)),
      first_(first ? std::move(first) : program_),
      head_(std::move(head)),
      shortlist_(std::move(shortlist)),
      original_(std::move(original)) {
  const LMHeadKernel& whole = original_ ? *original_ : *head_;
  require(&head_->engine() == &engine() && &whole.engine() == &engine() &&
              &first_->engine() == &engine(),
          "the programs and the heads must share an engine");
  require(head_->vocabulary() == (shortlist_.empty() ? whole.vocabulary() : size_of(shortlist_)),
          "the head needs a row for each token of the shortlist");
  const int highest = original_ ? original_->vocabulary() - 1 : kMaxSize;
  for (const int token : shortlist_) within(token, 0, highest, "a token id");
}

void DraftLoop::grow(std::vector<Drafting>& batch, Vectors vectors) {
  std::vector<Segment> segments;
  std::vector<TreeRows> growing;
  for (Drafting& drafting : batch) {
    const Segment& root = drafting.root;
    require(root.outputs == 1 && !root.positions.empty(), "a tree grows from one scored row");
    within(root.positions.back(), 0, kMaxSize, "a position");
    drafting.tree.clear();
    drafting.rows.clear();
    segments.push_back(root);
    growing.emplace_back(drafting);
  }
  std::vector<float> fed_back;
  const auto has_rows = [](const Segment& one) { return one.outputs > 0; };
  for (Program* program = first_.get(); std::ranges::any_of(segments, has_rows);
       program = program_.get()) {
    const Outputs outputs = program->run(segments, vectors);
    const Output* feedback = outputs.contains("feedback") ? &outputs.at("feedback") : nullptr;
    fed_back.clear();
    require(outputs.contains("hidden"), "the program has no output named hidden");
    const auto& [width, hidden] = outputs.at("hidden");
    const std::vector<bool> finite = head_->prepare(
        hidden.data(), static_cast<int>(hidden.size() / width), static_cast<int>(width));
    require(!feedback || feedback->values.size() / feedback->width == finite.size(),
            "each row needs one feedback");
    std::size_t row = 0;
    for (std::size_t at = 0; at < batch.size(); ++at) {
      if (segments[at].outputs == 0) continue;
      batch[at].rows.push_back(segments[at].outputs);
      for (const int node : growing[at].nodes()) {
        batch[at].tree.expand(
            node, finite.at(row)
                      ? choices(static_cast<int>(row), &hidden[row * width],
                                static_cast<int>(width), batch[at], growing[at].answer_after(node))
                      : Top{});
        if (feedback != nullptr) {
          growing[at].keep_feedback(node, &feedback->values[row * feedback->width],
                                    feedback->width);
        }
        ++row;
      }
      growing[at].advance(segments[at]);
      growing[at].append_vectors(fed_back);
    }
    const int floats = feedback != nullptr ? static_cast<int>(feedback->width) : 1;
    vectors = {fed_back.data(), size_of(fed_back) / floats, floats};
  }
}

Top DraftLoop::choices(int row, const float* hidden, int width, const Drafting& drafting,
                       const Indices& answer) {
  const bool by_probability = drafting.tree.by_probability();
  const int candidates =
      by_probability ? DraftTree::kOptions : DraftTree::kRanks + kExtraCandidates;
  const LogitEdits edits = drafting.processors->edits(answer);
  LogitRow logits(engine().kernels.logits, edited(head_->all_logits(row), edits),
                  head_->vocabulary());
  Top rough = logits.top(drafting.sampler->drafted_from(candidates));
  for (auto& [token, logit] : rough) token = shortlist_.empty() ? token : shortlist_[token];
  // The noise is added first, since it leaves fewer tokens to rescore.
  Top top = drafting.sampler->with_noise(rough, size_of(answer), candidates);
  if (original_) rescore(top, rough, edits, hidden, width);
  std::erase_if(top, [](const auto& token) { return !std::isfinite(token.second); });
  std::ranges::sort(top, kRanksHigher);
  if (by_probability && !top.empty()) {
    // Noise leaves only these tokens comparable.
    double total = 0;
    for (const auto& [token, score] : top) total += std::exp(score - top[0].second);
    total = top[0].second + std::log(total);
    if (drafting.sampler->temperature == 0)
      total = std::max<double>(total, head_->log_sum_exp(row));
    for (auto& [token, score] : top) score -= static_cast<float>(total);
  }
  return top;
}

void DraftLoop::rescore(Top& top, const Top& rough, const LogitEdits& edits, const float* hidden,
                        int width) {
  Indices tokens;
  for (const auto& [token, score] : top) tokens.push_back(token);
  const std::vector<float> rescored = original_->logits_of(hidden, width, tokens);
  for (std::size_t at = 0; at < top.size(); ++at) {
    const float before = std::ranges::find(rough, tokens[at], &Top::value_type::first)->second;
    top[at].second += edits.apply(tokens[at], rescored[at]) - before;
  }
}

const float* DraftLoop::edited(const float* logits, const LogitEdits& edits) {
  if (edits.empty()) return logits;
  edited_.assign(logits, logits + head_->vocabulary());
  if (shortlist_.empty()) {
    edits.apply_with_timestamps(edited_.data(), size_of(edited_));
    return edited_.data();
  }
  if (places_.empty()) {
    places_.assign(std::ranges::max(shortlist_) + 1, -1);
    for (int place = 0; place < size_of(shortlist_); ++place) places_[shortlist_[place]] = place;
  }
  LogitEdits listed{edits.bans_all, edits.list, {}};
  for (LogitEdit& edit : listed.list) {
    edit.token = edit.token >= 0 && edit.token < size_of(places_) ? places_[edit.token] : -1;
  }
  listed.apply(edited_.data(), size_of(edited_));
  edits.apply_timestamps(edited_.data(), shortlist_);
  return edited_.data();
}

}  // namespace headlong
