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
      : drafting_(drafting), layout_(drafting.root.table.size()) {}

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
    take(segment.prefixes, layout_.prefixes);
    take(segment.extras, layout_.extras);
    segment.table = segment.table.extended(segment.slots);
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
  Indices nodes_{DraftTree::kRoot};
  // Each expanded node's row in the layout.
  std::map<int, int> rows_{{DraftTree::kRoot, -1}};
};

}  // namespace

DraftLoop::DraftLoop(std::shared_ptr<Program> program, std::shared_ptr<LMHeadKernel> head,
                     Indices shortlist, std::shared_ptr<LMHeadKernel> original)
    : program_(std::move(program)),
      head_(std::move(head)),
      shortlist_(std::move(shortlist)),
      original_(std::move(original)) {
  require(&head_->engine() == &engine() && &original_->engine() == &engine(),
          "the program and the heads must share an engine");
  require(
      head_->vocabulary() == (shortlist_.empty() ? original_->vocabulary() : size_of(shortlist_)),
      "the head needs a row for each token of the shortlist");
  for (const int token : shortlist_) within(token, 0, original_->vocabulary() - 1, "a token id");
}

void DraftLoop::grow(std::vector<Drafting>& batch) {
  std::vector<Segment> segments;
  std::vector<TreeRows> growing;
  for (Drafting& drafting : batch) {
    const Segment& root = drafting.root;
    require(root.outputs == 1 && root.tokens.size() == 1, "a tree grows from one scored row");
    drafting.tree.clear();
    drafting.rows.clear();
    segments.push_back(root);
    growing.emplace_back(drafting);
  }
  while (std::ranges::any_of(segments, [](const Segment& one) { return one.outputs > 0; })) {
    const Outputs outputs = program_->run(segments);
    require(outputs.contains("hidden"), "the program has no output named hidden");
    const auto& [width, hidden] = outputs.at("hidden");
    const std::vector<bool> finite = head_->prepare(
        hidden.data(), static_cast<int>(hidden.size() / width), static_cast<int>(width));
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
        ++row;
      }
      growing[at].advance(segments[at]);
    }
  }
}

Top DraftLoop::choices(int row, const float* hidden, int width, const Drafting& drafting,
                       const Indices& answer) {
  constexpr int kCandidates = DraftTree::kRanks + kExtraCandidates;
  const LogitEdits edits = drafting.processors->edits(answer);
  LogitRow logits(engine().kernels.logits, head_->all_logits(row), head_->vocabulary());
  logits.edit(in_shortlist(edits));
  Top rough = logits.top(drafting.sampler->drafted_from(kCandidates));
  for (auto& [token, logit] : rough) token = shortlist_.empty() ? token : shortlist_[token];
  // The noise is added first, since it leaves fewer tokens to rescore.
  Top top = drafting.sampler->with_noise(rough, size_of(answer), kCandidates);
  Indices tokens;
  for (const auto& [token, score] : top) tokens.push_back(token);
  const std::vector<float> rescored = original_->logits_of(hidden, width, tokens);
  for (std::size_t at = 0; at < top.size(); ++at) {
    const float before = std::ranges::find(rough, tokens[at], &Top::value_type::first)->second;
    top[at].second += edits.apply(tokens[at], rescored[at]) - before;
  }
  std::erase_if(top, [](const auto& token) { return !std::isfinite(token.second); });
  std::ranges::sort(top, kRanksHigher);
  return top;
}

LogitEdits DraftLoop::in_shortlist(LogitEdits edits) {
  if (shortlist_.empty() || edits.list.empty()) return edits;
  if (places_.empty()) {
    places_.assign(original_->vocabulary(), -1);
    for (int place = 0; place < size_of(shortlist_); ++place) places_[shortlist_[place]] = place;
  }
  for (LogitEdit& edit : edits.list) {
    edit.token = edit.token >= 0 && edit.token < size_of(places_) ? places_[edit.token] : -1;
  }
  return edits;
}

}  // namespace headlong
