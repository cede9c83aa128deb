// Finds the formulas of ops::quantise and ops::dequantise, and the products between them. Only those formulas count:
// they are marked to stay in float32.
#include <cmath>
#include <numeric>

#include "canonical/match.hpp"
#include "canonical/passes.hpp"
#include "canonical/quantised_builder.hpp"
#include "canonical/repetition.hpp"
#include "ir/weight_blocks.hpp"
#include "ops/integer_product.hpp"

namespace isobit::canonical {
namespace {

using ir::Builder;
using ir::Fn;
using ir::Id;
using ir::Node;
using ir::Op;

bool is_byte(DType dtype) { return dtype == DType::i8 || dtype == DType::u8 || dtype == kFloat8; }

/// A tensor of 8-bit integers is its codes plus `offset`.
struct Codes {
  Id id;
  float offset = 0;
};

/// (codes + offset - zero) times each of the scales. They all have one shape.
struct Dequantised {
  Codes codes;
  std::vector<Id> scales;
  std::optional<Id> zero;
};

class Recogniser {
 public:
  Recogniser(Builder& builder, const Evaluator& evaluate) : b_(builder), quantised_(builder), evaluate_(evaluate) {}

  Id add(Node node) {
    if (is_byte(node.dtype)) return add_bytes(std::move(node));
    if (is_quantised_integer(node.dtype) && node.is(Fn::cast) && codes_.contains(node.inputs[0])) {
      const Codes& codes = codes_.at(node.inputs[0]);
      return shifted(codes.id, codes.offset, node.dtype);
    }
    const bool is_product = node.op == Op::matmul || node.op == Op::conv;
    if (is_product && !node.keep_fp32 && compute_type(node.dtype) == DType::f32) {
      if (const std::optional<Id> product = quantised_product(node)) return *product;
    }
    if (node.is(Fn::mul) && node.keep_fp32 && compute_type(node.dtype) == DType::f32) {
      if (const std::optional<Id> real = dequantisation(node)) return *real;
    }
    return quantised_.add(std::move(node));
  }

 private:
  std::optional<double> number_of(Id id) { return ops::uniform_number({b_, id}); }

  Id shifted(Id x, double offset, DType dtype) {
    return offset == 0 ? b_.cast(x, dtype) : b_.map(Fn::add, {x, quantised_.number(offset)}, dtype);
  }

  [[nodiscard]] Id before_widening(Id id) const {
    return b_[id].is(Fn::cast) && is_half(b_.dtype(b_[id].inputs[0])) ? b_[id].inputs[0] : id;
  }

  /// Before a product, every step is as exact as the model defines it, so a tie must fall as it does there.
  bool follows_a_product(Id id) {
    for (auto next = static_cast<Id>(follows_product_.size()); next <= id; ++next) {
      follows_product_.push_back(ir::multiplies(b_[next].op) ||
                                 std::ranges::any_of(b_[next].inputs, [&](Id x) { return follows_product_[x] != 0; }));
    }
    return follows_product_[id] != 0 && !quantised_.is_input_free(id);
  }

  /// The codes of cast(round(x / scale) + zero), or of cast(x / scale) to float8.
  std::optional<Codes> quantisation(const Node& cast) {
    const Id steps = cast.inputs[0];
    if (!cast.keep_fp32 || compute_type(b_.dtype(steps)) != DType::f32) return std::nullopt;
    Id ratio = steps;
    std::optional<double> zero = 0;
    if (cast.dtype != kFloat8) {
      const auto is_rounded = [&](Id x) { return b_[before_widening(x)].is(Fn::round); };
      const auto sum = match_either(b_, steps, Fn::add, is_rounded);
      if (!sum && !is_rounded(steps)) return std::nullopt;
      if (sum) zero = number_of(sum->second);
      ratio = b_[before_widening(sum ? sum->first : steps)].inputs[0];
    }
    if (!b_[ratio].is(Fn::div)) return std::nullopt;

    const float lowest = cast.dtype == DType::i8 ? -128 : 0;
    const auto scale = static_cast<float>(number_of(b_[ratio].inputs[1]).value_or(0));
    Steps wanted{cast.dtype == kFloat8 ? kFloat8 : cast.dtype == DType::i8 ? kQInt8 : kQUInt8, scale};
    if (zero && cast.dtype != kFloat8) wanted = Steps::of_bytes(scale, static_cast<float>(*zero) - lowest);
    const float offset = wanted.dtype == kQInt8 ? lowest + 128 : lowest;
    const bool folds = zero && std::isnormal(scale) && scale > 0 && follows_a_product(b_[ratio].inputs[0]);
    return Codes{folds ? quantised_.quantise(b_[ratio].inputs[0], wanted).codes : shifted(steps, -offset, wanted.dtype),
                 offset};
  }

  /// The same node on the codes of its inputs.
  std::optional<Codes> moved_codes(Node node) {
    const std::size_t moved = moved_inputs(node);
    if (moved == 0 || !codes_.contains(node.inputs[0])) return std::nullopt;
    const Codes first = codes_.at(node.inputs[0]);
    node.dtype = b_.dtype(first.id);
    for (Id& input : std::span(node.inputs).first(moved)) {
      const Codes codes = codes_.contains(input) ? codes_.at(input) : Codes{b_.cast(input, DType::f32)};
      input = shifted(codes.id, codes.offset - first.offset, node.dtype);
    }
    return Codes{b_.add(std::move(node)), first.offset};
  }

  Id add_bytes(Node node) {
    const std::optional<Codes> codes = node.is(Fn::cast) ? quantisation(node) : moved_codes(node);
    if (!codes) return b_.add(std::move(node));
    const Id id = b_.cast(codes->offset == 0 ? codes->id : shifted(codes->id, codes->offset, DType::f32), node.dtype);
    codes_.emplace(id, *codes);
    return id;
  }

  /// The tensor of bytes that `id` is as float32.
  [[nodiscard]] std::optional<Id> bytes_under(Id id) {
    const Id base = ir::base_of(b_, id);
    if (!b_[base].is(Fn::cast) || !is_byte(b_.dtype(b_[base].inputs[0]))) return std::nullopt;
    return ir::replay_views(b_, id, base, b_[base].inputs[0]);
  }

  [[nodiscard]] bool is_zero_point(Id id, DType dtype) {
    if (const std::optional<Id> bytes = bytes_under(id)) return b_.dtype(*bytes) == dtype;
    const double above_lowest = ir::uniform_value(b_, id).value_or(-1000) + (dtype == DType::i8 ? 128 : 0);
    return dtype != kFloat8 && above_lowest >= 0 && above_lowest <= 255 && above_lowest == std::trunc(above_lowest);
  }

  /// (cast(bytes) - zero) * scale
  std::optional<Id> dequantisation(const Node& mul) {
    for (const int side : {0, 1}) {
      const Node& centred = b_[mul.inputs[side]];
      const std::optional<Id> zero = centred.is(Fn::sub) ? std::optional(centred.inputs[1]) : std::nullopt;
      const std::optional<Id> bytes = bytes_under(zero ? centred.inputs[0] : mul.inputs[side]);
      if (!bytes || (zero && !is_zero_point(*zero, b_.dtype(*bytes)))) continue;
      const DType dtype = b_.dtype(*bytes);
      const bool has_codes = codes_.contains(*bytes);
      const Codes codes = has_codes ? codes_.at(*bytes)
                                    : Codes{b_.cast(*bytes, dtype == DType::i8   ? kQInt8
                                                            : dtype == DType::u8 ? kQUInt8
                                                                                 : dtype)};
      const Dequantised parts{codes, {mul.inputs[1 - side]}, zero};
      const Id id = has_codes
                        ? quantised_.dequantise(with_parameters(parts, [&](Id x) { return smallest(x); }), mul.dtype)
                        : b_.add(mul);
      dequantised_.emplace(id, parts);
      return id;
    }
    return std::nullopt;
  }

  /// A parameter without its repetitions along whole axes.
  Id smallest(Id parameter) {
    const Id base = ir::base_of(b_, parameter);
    if (const std::optional<double> number = number_of(parameter)) return quantised_.number(*number);
    if (product(b_.shape(base)) == 1) return b_.reshape(base, {});
    const Ints runs = repeated_runs(b_, parameter);
    for (int axis = 0; axis < std::ssize(runs); ++axis) {
      if (runs[axis] == kWholeAxis && b_.shape(parameter)[axis].bounds().low > 0)
        parameter = b_.slice_axis(parameter, axis, 0, 1);
    }
    return parameter;
  }

  template <class Reduce>
  Quantised with_parameters(const Dequantised& x, const Reduce& reduce) {
    const ops::KeepFloat32 exact(b_);
    Id scale = quantised_.number(1);
    for (const Id factor : x.scales) scale = quantised_.times(scale, reduce(factor));
    const Id zero = x.zero ? reduce(*x.zero) : quantised_.number(0);
    return {x.codes.id, scale, quantised_.plus(zero, quantised_.number(0 - x.codes.offset))};
  }

  std::optional<Dequantised> padded(const Node& pad, const Dequantised& x) {
    const Quantised whole = with_parameters(x, [&](Id parameter) { return smallest(parameter); });
    const Id zero = whole.zero.value();
    if (b_.rank(whole.scale) != 0 || b_.rank(zero) != 0) return std::nullopt;
    Node codes = pad;
    codes.dtype = b_.dtype(whole.codes);
    codes.inputs = {whole.codes, b_.cast(zero, codes.dtype)};
    return Dequantised{
        {b_.add(std::move(codes))}, {b_.broadcast(whole.scale, pad.shape)}, b_.broadcast(zero, pad.shape)};
  }

  /// An operand that is dequantised, and then perhaps viewed, padded with zeros, or scaled as by a batch norm.
  std::optional<Dequantised> operand(Id id, int depth = 4) {
    const Id base = ir::base_of(b_, id);
    const Node& node = b_[base];
    std::optional<Dequantised> x;
    if (const auto found = dequantised_.find(base); found != dequantised_.end()) {
      x = found->second;
    } else if (depth == 0 || compute_type(node.dtype) != DType::f32) {
      return x;
    } else if (node.is(Fn::cast) || (node.op == Op::pad && is_number(b_, node.inputs[1], 0))) {
      x = operand(node.inputs[0], depth - 1);
      if (x && node.op == Op::pad) x = padded(node, *x);
    } else if (node.is(Fn::mul)) {
      for (int side = 0; !x && side < 2; ++side) {
        if (quantised_.is_input_free(node.inputs[1 - side])) x = operand(node.inputs[side], depth - 1);
        if (x) x->scales.push_back(node.inputs[1 - side]);
      }
    }
    if (!x) return x;
    const auto view = [&](Id& part) { part = ir::replay_views(b_, id, base, part); };
    view(x->codes.id);
    std::ranges::for_each(x->scales, view);
    if (x->zero) view(*x->zero);
    return x;
  }

  /// Codes with one scale and zero point for all of them, or for weights one for each column.
  std::optional<Quantised> for_product(const Dequantised& x, const Node& product, bool are_weights) {
    const Quantised found = with_parameters(x, [&](Id parameter) { return smallest(parameter); });
    const auto suits = [&](Id parameter) {
      const Shape& shape = b_.shape(parameter);
      if (shape.empty() || !are_weights) return shape.empty();
      return product.op == Op::conv ? isobit::product(std::span(shape).subspan(1)) == 1 : shape.rbegin()[1] == 1;
    };
    return suits(found.scale) && suits(found.zero.value()) ? std::optional(found) : std::nullopt;
  }

  std::optional<Id> quantised_product(const Node& product) {
    const std::optional<Dequantised> weights = operand(product.inputs[1]);
    if (!weights) return std::nullopt;
    const std::optional<Dequantised> x = operand(product.inputs[0]);
    const bool are_floats = b_.dtype(weights->codes.id) == kFloat8;
    if (x && (b_.dtype(x->codes.id) == kFloat8) == are_floats) {
      const std::optional<Quantised> a = for_product(*x, product, false), b = for_product(*weights, product, true);
      if (a && b) return quantised_.product(product, *a, *b);
    }
    const Id matrix = product.inputs[1];
    const bool has_weights = product.op == Op::matmul && b_.rank(matrix) == 2 && quantised_.is_input_free(matrix) &&
                             !quantised_.is_input_free(product.inputs[0]);
    return has_weights && !are_floats ? in_blocks(product, *weights) : std::nullopt;
  }

  std::optional<Id> in_blocks(const Node& matmul, const Dequantised& weights) {
    constexpr std::int64_t kLongestBlock = 256;
    const std::optional<Ints> sizes = static_sizes(b_.shape(matmul.inputs[1]));
    if (!sizes || (*sizes)[0] * (*sizes)[1] == 0) return std::nullopt;
    const std::int64_t terms = (*sizes)[0];
    std::int64_t length = std::gcd(terms, kLongestBlock);
    for (const Id scale : weights.scales) length = std::gcd(length, repeated_runs(b_, scale)[0]);
    if (weights.zero) length = std::gcd(length, repeated_runs(b_, *weights.zero)[0]);
    if (length < ir::kShortestWeightBlock) return std::nullopt;

    const Shape blocks{terms / length, (*sizes)[1]};
    const Quantised parts =
        with_parameters(weights, [&](Id x) { return b_.slice_axis(x, 0, 0, terms / length, length); });
    const Id zeros = b_.broadcast(parts.zero.value(), blocks);
    const auto extreme = [&](Fn fn) {
      return b_.map(fn, {b_.reduce(fn, b_.reduce(fn, parts.codes, {0}), {1}), b_.reduce(fn, zeros, {0, 1})},
                    DType::f32);
    };
    const ir::Graph extremes = b_.extract({extreme(Fn::min), extreme(Fn::max)});
    if (std::ranges::any_of(extremes.nodes,
                            [](const Node& node) { return !static_sizes(node.shape) || !static_sizes(node.exprs); }))
      return std::nullopt;
    const std::vector<Tensor> range = evaluate_(lower_normalisations(extremes));
    const double lowest = real_at(range[0], 0);
    Node product = matmul;
    product.inputs[0] =
        b_.reshape(product.inputs[0], ops::joined({matmul.shape.begin(), matmul.shape.end() - 1}, {terms}));
    return b_.add(ir::with_weight_blocks(b_, product, shifted(parts.codes, -lowest, kQUInt8),
                                         real_at(range[1], 0) - lowest < 16 ? 4 : 8, b_.broadcast(parts.scale, blocks),
                                         shifted(zeros, -lowest, DType::f32)));
  }

  Builder& b_;
  QuantisedBuilder quantised_;
  const Evaluator& evaluate_;
  std::map<Id, Codes> codes_;
  std::map<Id, Dequantised> dequantised_;
  std::vector<char> follows_product_;
};

}  // namespace

ir::Graph recognise_quantised(ir::Graph graph, const Evaluator& evaluate) {
  if (std::ranges::none_of(graph.nodes, is_byte, &Node::dtype)) return graph;
  std::optional<Recogniser> recogniser;
  return ir::rewrite(std::move(graph), [&](Builder& b, Node node, Id) {
    if (!recogniser) recogniser.emplace(b, evaluate);
    return recogniser->add(std::move(node));
  });
}

}  // namespace isobit::canonical
