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
      : drafting_(drafting), trunk_(size_of(drafting.root.table)) {}

  [[nodiscard]] const Indices& nodes() const { return nodes_; }

  // Replaces the rows of `segment` with those of the nodes that are to be expanded next.
  void advance(Segment& segment) {
    const DraftTree& tree = drafting_.tree;
    nodes_ = tree.next_to_expand(size_of(drafting_.slots) - size_of(entries_));
    segment.tokens = segment.positions = segment.slots = segment.prefixes = {};
    segment.extras.clear();
    segment.outputs = size_of(nodes_);
    for (const int node : nodes_) {
      const int slot = drafting_.slots[entries_.size()];
      entries_[node] = size_of(segment.table);
      segment.table.push_back(slot);
      Indices extras;
      for (const int above : path_to(node)) extras.push_back(entries_.at(above));
      segment.tokens.push_back(tree.token(node));
      segment.positions.push_back(drafting_.root.positions[0] + size_of(extras));
      segment.slots.push_back(slot);
      // A node that sees every entry before its own needs no list.
      int unbroken = 0;
      while (unbroken < size_of(extras) && extras[unbroken] == trunk_ + unbroken) ++unbroken;
      segment.prefixes.push_back(trunk_ + unbroken);
      segment.extras.emplace_back(extras.begin() + unbroken, extras.end());
    }
  }

  [[nodiscard]] Indices answer_after(int node) const {
    Indices answer = drafting_.answer;
    for (const int above : path_to(node)) answer.push_back(drafting_.tree.token(above));
    return answer;
  }

 private:
  [[nodiscard]] Indices path_to(int node) const {
    Indices path;
    for (; node != DraftTree::kRoot; node = drafting_.tree.parent(node)) path.push_back(node);
    std::ranges::reverse(path);
    return path;
  }

  const Drafting& drafting_;
  int trunk_;
  Indices nodes_{DraftTree::kRoot};
  // Where in the table each node's row stands.
  std::map<int, int> entries_;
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
