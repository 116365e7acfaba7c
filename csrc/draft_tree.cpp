#include "draft_tree.h"

#include <algorithm>
#include <utility>

namespace headlong {
namespace {

// A runner-up below this earns no row, however the rates scale it.
constexpr double kMinProbability = 0.005;
constexpr double kMaxProbability = 0.99;

}  // namespace

DraftTree::DraftTree(Settings settings) : settings_(std::move(settings)) {
  const std::size_t ranks = by_probability() ? 1 : kRanks;
  require(settings_.rates.size() == (settings_.margins.size() + 1) * ranks + 1,
          "every bucket needs a rate for each rank");
  require(!settings_.drafting.streaming.empty() && !settings_.verifying.streaming.empty(),
          "a pass needs a cost");
  clear();
}

void DraftTree::clear() {
  nodes_.assign(1, {0, kRoot, 0, 1, 1});
  expanded_ = 0;
  reached_ = kRoot;
}

int DraftTree::add(int token, int parent, double probability) {
  require(!std::isnan(probability), "a node's probability must be a number");
  const Node& above = at(parent);
  probability = std::clamp(probability, 0.0, 1.0);
  const bool ends = std::ranges::count(settings_.end_tokens, token) > 0;
  nodes_.push_back({token, parent, above.depth + 1, probability, above.chance * probability, ends});
  return size() - 1;
}

int DraftTree::expand(int node, const Top& top) {
  require(!at(node).expanded && !at(node).ends, "the node cannot be expanded");
  const auto bucket_of = [&](double value) {
    return static_cast<int>(
        std::ranges::count_if(settings_.margins, [&](double end) { return end <= value; }));
  };
  const double margin = top.size() > 1 ? top[0].second - top[1].second : INFINITY;
  const int first = size();
  for (int rank = 0; rank < std::min(size_of(top), by_probability() ? kOptions : kRanks); ++rank) {
    const double claimed = by_probability() ? std::exp(std::min(top[rank].second, 0.0F)) : 1;
    if (rank > 0 && claimed < kMinProbability) break;
    const int rate = by_probability() ? bucket_of(claimed) : bucket_of(margin) * kRanks + rank;
    const double probability = claimed * settings_.rates[rate];
    add(top[rank].first, node, std::min(probability, by_probability() ? kMaxProbability : 1));
    nodes_.back().rate = rate;
    nodes_.back().claimed = claimed;
  }
  const int children = size() - first;
  Node& expanded = nodes_[node + 1];
  expanded.expanded = true;
  expanded.first_child = first;
  expanded.children = children;
  ++expanded_;
  return children > 0 && can_expand(first) ? first : -1;
}

bool DraftTree::can_expand(int node) const {
  return !at(node).expanded && !at(node).ends && at(node).depth < settings_.max_depth;
}

// What a node's best child saves, less its row in the target's pass.
double DraftTree::gain(int node, int others) const {
  const int rows = 1 + expanded_ + others;
  return chance(node) * settings_.rates.back() * settings_.saving -
         (settings_.verifying(rows + 1) - settings_.verifying(rows));
}

bool DraftTree::pays_to_expand(int node) const { return gain(node, 0) >= settings_.drafting(1); }

Indices DraftTree::next_to_expand(int most) const {
  Indices nodes;
  std::size_t best_count = 0;
  double best = 0;
  double total = 0;
  for (const int node : by_chance()) {
    if (!can_expand(node)) continue;
    if (size_of(nodes) >= most || gain(node, size_of(nodes)) <= 0) break;
    total += gain(node, size_of(nodes));
    nodes.push_back(node);
    if (const double net = total - settings_.drafting(size_of(nodes)); net >= best) {
      best = net;
      best_count = nodes.size();
    }
  }
  nodes.resize(best_count);
  return nodes;
}

// None is likelier than its parent, and among equals the earlier comes first, so parents stay
// ahead.
Indices DraftTree::by_chance() const {
  Indices order;
  std::vector<bool> dropped(nodes_.size());
  for (int node = 0; node < size(); ++node) {
    dropped[node + 1] = at(node).ends || dropped[parent(node) + 1];
    if (!dropped[node + 1]) order.push_back(node);
  }
  std::ranges::sort(order, [&](int a, int b) {
    return kRanksHigher(std::pair(a, chance(a)), std::pair(b, chance(b)));
  });
  return order;
}

std::vector<double> DraftTree::chances() const {
  std::vector<double> chances;
  for (const int node : by_chance()) chances.push_back(chance(node));
  return chances;
}

DraftTree::Selection DraftTree::likeliest(int count) const {
  Indices taken = by_chance();
  taken.resize(within(count, 0, size_of(taken), "the count of nodes"));
  std::vector<Indices> children(nodes_.size());
  for (const int node : taken) children[parent(node) + 1].push_back(node);
  Selection selection;
  Indices numbers(nodes_.size(), kRoot);
  for (Indices unvisited(children[0].rbegin(), children[0].rend()); !unvisited.empty();) {
    const int node = unvisited.back();
    unvisited.pop_back();
    unvisited.insert(unvisited.end(), children[node + 1].rbegin(), children[node + 1].rend());
    numbers[node + 1] = size_of(selection.nodes);
    selection.nodes.push_back(node);
    selection.tokens.push_back(token(node));
    selection.parents.push_back(numbers[parent(node) + 1]);
    selection.probabilities.push_back(at(node).probability);
  }
  return selection;
}

std::vector<DraftTree::Outcome> DraftTree::follow(const Indices& tokens) {
  std::vector<Outcome> outcomes;
  for (const int next : tokens) {
    if (!reached_ || at(*reached_).children == 0) break;
    const Node& node = at(*reached_);
    reached_.reset();
    for (int rank = 0; rank < node.children; ++rank) {
      const Node& child = at(node.first_child + rank);
      if (child.token == next) reached_ = node.first_child + rank;
      outcomes.emplace_back(child.rate, child.token == next, child.claimed);
    }
    outcomes.emplace_back(size_of(settings_.rates) - 1, reached_ == node.first_child, 1);
  }
  return outcomes;
}

}  // namespace headlong
