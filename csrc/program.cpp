#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace headlong {
namespace {

// Row-wise work on this many rows takes about as long as handing it to another thread.
constexpr int kChunkRows = 4;

}  // namespace

Program::Program(std::shared_ptr<KVCache> cache)
    : engine_(cache->engine()), cache_(std::move(cache)) {}

int Program::width(int buffer) const {
  return widths_[within(buffer, 0, size_of(widths_) - 1, "a buffer's number")];
}

Strided Program::rows_of(int buffer) const {
  return {engine_->buffers[buffer].data(), padded_stride(widths_[buffer])};
}

float* Program::row_of(int buffer, int row) const {
  const Strided rows = rows_of(buffer);
  return rows.data + row * rows.stride;
}

Strided Program::rows_of(Columns columns) const {
  return {row_of(columns, 0), rows_of(columns.buffer).stride};
}

float* Program::row_of(Columns columns, int row) const {
  return row_of(columns.buffer, row) + columns.offset;
}

void Program::check(Columns columns, std::int64_t wanted) const {
  within(columns.offset, 0, width(columns.buffer) - std::int64_t{columns.width}, "the offset");
  require(columns.width > 0 && columns.width == wanted, "the columns have the wrong width");
}

template <class Body>
void Program::for_each_row(const Pass& pass, const Body& body) const {
  engine_->pool.run(divide_up(pass.rows(), kChunkRows), [&](int chunk, int /*thread*/) {
    const int end = std::min((chunk + 1) * kChunkRows, pass.rows());
    for (int row = chunk * kChunkRows; row < end; ++row) body(row);
  });
}

int Program::add_buffer(int floats) {
  widths_.push_back(within(floats, 1, kMaxSize, "a buffer's width"));
  if (engine_->buffers.size() < widths_.size()) engine_->buffers.emplace_back();
  return size_of(widths_) - 1;
}

void Program::add_embed(const Matrix& table, float scale, int out, bool takes_vectors) {
  check_table(table, out);
  operations_.emplace_back([this, table, scale, out, takes_vectors](const Pass& pass) {
    for (int row = 0, given = 0; row < pass.rows(); ++row) {
      if (within(pass.tokens()[row], kGiven, table.outputs() - 1, "a token id") != kGiven) continue;
      if (takes_vectors) {
        std::copy_n(pass.vector(given++, table.inputs()), table.inputs(), row_of(out, row));
      } else {
        std::fill_n(row_of(out, row), table.inputs(), 0.0F);
      }
    }
    for_each_row(pass, [&](int row) {
      if (pass.tokens()[row] == kGiven) return;
      float* values = row_of(out, row);
      engine_->kernels.unpack(table.panels(), pass.tokens()[row], table.inputs(), values);
      for (int at = 0; at < table.inputs(); ++at) values[at] *= scale;
    });
  });
}

void Program::add_load(int out) {
  operations_.emplace_back([this, out, floats = width(out)](const Pass& pass) {
    for (int row = 0; row < pass.rows(); ++row) {
      std::copy_n(pass.vector(row, floats), floats, row_of(out, row));
    }
  });
}

void Program::add_positions(const Matrix& table, int offset, int out) {
  check_table(table, out);
  within(offset, 0, table.outputs() - 1, "the positions' offset");
  const int spare = add_buffer(table.inputs());
  operations_.emplace_back([this, table, offset, spare, out](const Pass& pass) {
    for (const AttentionMask& mask : pass.masks()) {
      within(mask.position, 0, table.outputs() - offset - 1, "a position");
    }
    for_each_row(pass, [&](int row) {
      float* values = row_of(out, row);
      float* added = row_of(spare, row);
      const int entry = offset + pass.masks()[row].position;
      engine_->kernels.unpack(table.panels(), entry, table.inputs(), added);
      for (int at = 0; at < table.inputs(); ++at) values[at] += added[at];
    });
  });
}

void Program::check_table(const Matrix& table, int out) const {
  table.check_packed_for(*engine_);
  require(table.exact() && table.sections().empty(), "a table must be as stored, in one format");
  require(!table.gated() && width(out) == table.inputs(), "the table does not fit its buffer");
}

void Program::add_normalise(const Norm& norm, int in, int out, int offset, int groups,
                            bool accumulate) {
  const int columns = std::min(width(in), width(out)) - within(offset, 0, kMaxSize, "the offset");
  within(groups, 1, columns / norm.size(), "the count of groups to normalise");
  operations_.emplace_back([this, norm, in, out, offset, groups, accumulate](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      for (int at = offset; at < offset + groups * norm.size(); at += norm.size()) {
        engine_->kernels.normalise(row_of(in, row) + at, norm.size(), norm.view(),
                                   row_of(out, row) + at, accumulate);
      }
    });
  });
}

void Program::add_linear(Projection projection, int in, int out, bool accumulate) {
  const Matrix& matrix = projection.matrix();
  matrix.check_packed_for(*engine_);
  require(in != out && width(in) == matrix.inputs() && width(out) == matrix.outputs(),
          "the matrix does not fit its buffers");
  if (in == rectified_) projection.expect_sparse_inputs(*engine_);
  rectified_ = projection.rectifies() ? std::optional(out) : std::nullopt;
  matrices_.push_back(matrix);
  operations_.emplace_back(
      [this, projection, in, out, accumulate, next = matrices_.size()](const Pass& pass) {
        projection.apply(*engine_, rows_of(in), pass.rows(), rows_of(out), accumulate,
                         next < matrices_.size() ? &matrices_[next] : nullptr);
      });
}

void Program::add_multiply(Columns in, Columns out, const std::optional<Columns>& gate,
                           Activation activation, float scale, bool accumulate) {
  check(in, out.width);
  check(out, in.width);
  if (gate) check(*gate, gate->width == 1 ? 1 : in.width);
  operations_.emplace_back([=, this](const Pass& pass) {
    const Kernels& kernels = engine_->kernels;
    for_each_row(pass, [&](int row) {
      const float* gates = gate ? row_of(*gate, row) : nullptr;
      const bool shared = gate && gate->width == 1;
      const float factor = shared ? scale * kernels.activate_one(*gates, activation) : scale;
      kernels.multiply_row(row_of(in, row), shared ? nullptr : gates, in.width, activation, factor,
                           row_of(out, row), accumulate);
    });
  });
}

void Program::add_prune(int in, int out, float centre, float threshold) {
  require(width(in) == width(out), "pruning needs buffers of one width");
  rectified_ = out;
  operations_.emplace_back([=, this, floats = width(in)](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      std::transform(row_of(in, row), row_of(in, row) + floats, row_of(out, row), [=](float value) {
        return std::abs(value - centre) <= threshold ? 0.0F : value - centre;
      });
    });
  });
}

void Program::add_scale_by_position(Columns columns, float slope, int period) {
  check(columns, columns.width);
  within(period, 1, kMaxSize, "the period");
  operations_.emplace_back([=, this](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      const int periods = pass.masks()[row].position / period;
      const float factor = 1.0F + slope * std::log1p(static_cast<float>(periods));
      float* values = row_of(columns, row);
      engine_->kernels.multiply_row(values, nullptr, columns.width, Activation::kNone, factor,
                                    values, false);
    });
  });
}

void Program::add_route(int logits, int out, bool renormalise, const std::vector<float>& scales) {
  const int experts = width(logits);
  const int active = within(width(out) / 2, 1, experts, "the count of active experts");
  require(logits != out && width(out) % 2 == 0 && (scales.empty() || size_of(scales) == experts),
          "the router does not fit its buffers");
  operations_.emplace_back([=, this](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      route(row_of(logits, row), experts, active, renormalise,
            scales.empty() ? nullptr : scales.data(), row_of(out, row));
    });
  });
}

void Program::add_experts(const Experts& experts, int in, int routes, int out, bool accumulate) {
  experts.matrix().check_packed_for(*engine_);
  require(width(in) == experts.input_width() && width(out) == experts.output_width() &&
              width(routes) == 2 * experts.active() && routes != out,
          "the experts do not fit their buffers");
  rectified_.reset();
  operations_.emplace_back([=, this](const Pass& pass) {
    experts.apply(*engine_, rows_of(in), rows_of(routes), pass.rows(), rows_of(out), accumulate);
  });
}

void Program::add_convolve_block(const std::vector<float>& weights, int block, int in,
                                 Columns corrections, int out, bool accumulate) {
  const int floats = width(in);
  const int taps = within(size_of(weights) / floats, 1, kMaxSize, "the count of taps");
  const int groups = within(corrections.width / taps, 1, floats, "the count of groups");
  within(block, 1, kMaxSize, "the block size");
  check(corrections, std::int64_t{taps} * groups);
  require(size_of(weights) == taps * floats && floats % groups == 0 && width(out) == floats &&
              in != out && corrections.buffer != out,
          "the convolution does not fit its buffers");
  operations_.emplace_back([=, this, run = floats / groups](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      float* sums = row_of(out, row);
      if (!accumulate) std::fill_n(sums, floats, 0.0F);
      for (int tap = 0; tap < std::min(taps, row % block + 1); ++tap) {
        const float* values = row_of(in, row - tap);
        const float* fixed = &weights[std::size_t{1} * tap * floats];
        const float* added = row_of(corrections, row) + std::ptrdiff_t{tap} * groups;
        for (int group = 0; group < groups; ++group) {
          for (int at = group * run; at < (group + 1) * run; ++at) {
            sums[at] += (fixed[at] + added[group]) * values[at];
          }
        }
      }
    });
  });
}

void Program::add_convolve(const Convolution& convolution, Columns in, int out) {
  check(in, width(out));
  require(in.buffer != out, "a convolution needs a buffer of its own");
  convolution.check(*cache_, in.width);
  operations_.emplace_back([=, this](const Pass& pass) {
    convolution.apply(*engine_, *cache_, pass.walks(), rows_of(in), rows_of(out));
  });
}

void Program::add_scan(const Scan& scan, Columns queries, Columns keys, Columns values,
                       Columns time_steps, const std::optional<Columns>& betas, int out) {
  scan.check(*cache_);
  const Columns gains = betas.value_or(time_steps);
  for (const Columns one : {queries, keys})
    check(one, std::int64_t{scan.key_heads} * scan.key_size);
  for (const Columns one : {time_steps, gains}) check(one, scan.heads());
  check(values, std::int64_t{scan.heads()} * scan.value_size);
  for (const Columns one : {queries, keys, values, time_steps, gains}) {
    require(one.buffer != out && width(out) == values.width, "a scan needs a buffer of its own");
  }
  operations_.emplace_back([=, this](const Pass& pass) {
    const ScanInputs in{rows_of(queries), rows_of(keys), rows_of(values), rows_of(time_steps),
                        rows_of(gains)};
    scan.apply(*engine_, *cache_, pass.walks(), in, rows_of(out));
  });
}

void Program::add_rope_table(const std::vector<float>& frequencies, int out, float scale) {
  const int count = size_of(frequencies);
  require(width(out) == 2 * count, "the angles do not fit their buffer");
  operations_.emplace_back([this, frequencies, count, out, scale](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      float* angles = row_of(out, row);
      for (int at = 0; at < count; ++at) {
        // The product is rounded to float, as it was when the model was trained.
        const double angle = static_cast<float>(pass.masks()[row].position) * frequencies[at];
        angles[at] = static_cast<float>(std::cos(angle)) * scale;
        angles[at + count] = static_cast<float>(std::sin(angle)) * scale;
      }
    });
  });
}

void Program::add_rope(int buffer, int heads, int angles, int head_size) {
  within(head_size, width(angles), kMaxSize, "the head size");
  within(heads, 1, width(buffer) / head_size, "the count of heads to rotate");
  operations_.emplace_back([this, buffer, heads, head_size, angles](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      engine_->kernels.rotate(row_of(buffer, row), heads, head_size, widths_[angles],
                              row_of(angles, row));
    });
  });
}

void Program::add_store(int buffer, int offset, int layer) {
  const std::ptrdiff_t size = cache_->head_size(layer);
  const int heads = cache_->heads(layer);
  const std::ptrdiff_t keys_width = heads * size;
  within(offset, 0, width(buffer) - 2 * keys_width, "the keys' offset");
  operations_.emplace_back([=, this](const Pass& pass) {
    for_each_row(pass, [&](int row) {
      const float* from = row_of(buffer, row) + offset;
      for (int head = 0; head < heads; ++head, from += size) {
        const KeySource to = cache_->head(layer, head);
        engine_->kernels.write_row(from, to.keys, pass.slots()[row]);
        engine_->kernels.write_row(from + keys_width, to.values, pass.slots()[row]);
      }
    });
  });
}

void Program::add_attend(const Attender& attender, int queries, int out,
                         const std::optional<std::string>& weights) {
  attender.check(*cache_);
  const int floats = attender.heads * cache_->head_size(attender.layer);
  require(queries != out && width(queries) >= floats && width(out) == floats,
          "the heads do not fit their buffers");
  require(!weights || output_widths_.try_emplace(*weights, 0).second,
          "attention weights need an output of their own");
  operations_.emplace_back([this, attender, queries, out, weights](Pass& pass) {
    attender.apply(*engine_, *cache_, pass, rows_of(queries), rows_of(out),
                   weights ? &pass.outputs()[*weights] : nullptr);
  });
}

void Program::add_keep_outputs(const std::vector<int>& buffers) {
  for (const int buffer : buffers) within(buffer, 0, size_of(widths_) - 1, "a buffer's number");
  operations_.emplace_back([this, buffers](Pass& pass) {
    const Indices kept = pass.keep_outputs();
    for (const int buffer : buffers) {
      for (int row = 0; row < pass.rows(); ++row) {
        if (kept[row] == row) continue;
        std::copy_n(row_of(buffer, kept[row]), width(buffer), row_of(buffer, row));
      }
    }
  });
}

void Program::add_output(const std::string& name, int buffer, bool every_row) {
  const int floats = width(buffer);
  require(output_widths_.try_emplace(name, floats).first->second == floats,
          "the buffers of one output must have the same width");
  operations_.emplace_back([this, name, buffer, floats, every_row](Pass& pass) {
    auto& [output_width, values] = pass.outputs()[name];
    output_width = floats;
    Indices rows = every_row ? Indices(pass.rows()) : pass.output_rows();
    if (every_row) std::iota(rows.begin(), rows.end(), 0);
    for (const int row : rows) {
      values.insert(values.end(), row_of(buffer, row), row_of(buffer, row) + floats);
    }
  });
}

Outputs Program::run(const std::vector<Segment>& segments, Vectors vectors, const Walks* walks) {
  Pass pass(segments, vectors, walks);
  if (walks != nullptr) cache_->reserve(*walks);
  cache_->reserve(pass.slots_written());
  require(pass.slots_read() <= cache_->slots(), "a row sees a slot that was never written");
  cache_->place(pass.slots());
  for (int buffer = 0; buffer < size_of(widths_); ++buffer) {
    engine_->buffers[buffer].reserve(pass.rows() * padded_stride(widths_[buffer]));
  }
  for (const auto& operation : operations_) operation(pass);
  return std::move(pass.outputs());
}

}  // namespace headlong
