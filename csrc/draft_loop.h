// Runs a draft model for as many steps as pay, without a return to Python between them.
#pragma once

#include <memory>
#include <vector>

#include "draft_tree.h"
#include "head.h"
#include "program.h"

namespace headlong {

// One sequence's share of a call.
struct Drafting {
  // The rows of the first pass, of which the last scores the root.
  Segment root;
  // Empty slots, one for each further row that may be run.
  Indices slots;
  // The answer so far, up to the root.
  Indices answer;
  const Sampler* sampler;
  const Processors* processors;
  DraftTree tree;
  // The rows that it had in each pass.
  Indices rows;
};

class DraftLoop {
 public:
  // `head` scores the tokens of the shortlist, or all if that is empty, and any `original` rescores
  // the best of them. Both read the program's output named "hidden". A row's output "feedback", if
  // there is one, is the vector of its children's rows. The first pass runs `first`, if given.
  DraftLoop(std::shared_ptr<Program> program, std::shared_ptr<LMHeadKernel> head, Indices shortlist,
            std::shared_ptr<LMHeadKernel> original, std::shared_ptr<Program> first = nullptr);

  [[nodiscard]] Engine& engine() const { return program_->engine(); }

  // Grows each tree from nothing. The sequences share their passes, and each stops by itself.
  // `vectors` are for the rows of the first pass.
  void grow(std::vector<Drafting>& batch, Vectors vectors = {});

 private:
  Top choices(int row, const float* hidden, int width, const Drafting& drafting,
              const Indices& answer);
  void rescore(Top& top, const Top& rough, const LogitEdits& edits, const float* hidden, int width);
  // Of a row of `head_`. They last until the next call.
  const float* edited(const float* logits, const LogitEdits& edits);

  std::shared_ptr<Program> program_;
  std::shared_ptr<Program> first_;
  std::shared_ptr<LMHeadKernel> head_;
  Indices shortlist_;
  // Each token's place in the shortlist, or -1. It is made when first needed.
  Indices places_;
  std::vector<float> edited_;
  std::shared_ptr<LMHeadKernel> original_;
};

}  // namespace headlong
