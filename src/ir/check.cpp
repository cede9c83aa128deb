#include "ir/check.hpp"

#include <algorithm>
#include <utility>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "ir/attention.hpp"
#include "ir/plugin.hpp"
#include "ir/weight_blocks.hpp"

namespace isobit::ir {
namespace {

constexpr std::int64_t kLongestStride = std::int64_t{1} << 31;

bool is_reduction(Fn fn) { return fn == Fn::add || fn == Fn::mul || fn == Fn::min || fn == Fn::max; }

class Checker {
 public:
  Checker(const Node& node, std::span<const Node* const> inputs, std::span<const std::string> symbols,
          const RequirementSink& require)
      : node_(node), inputs_(inputs), symbols_(symbols), require_(require), rank_(node.shape.size()) {}

  void run() {
    if (rank_ > kHighestRank) reject("a tensor has {} axes, and the limit is {}", rank_, kHighestRank);
    double elements = 1;
    for (const Expr& size : node_.shape) {
      at_least_zero(size, "a size is negative");
      // An empty axis counts as 1, since the others still make strides.
      elements *= static_cast<double>(std::max<std::int64_t>(size.constant().value_or(1), 1));
    }
    kElementLimit.check(elements);
    for (const Node* input : inputs_) expect(has_results(input->op) == (node_.op == Op::result), "misplaced result");
    expect((node_.plugin != nullptr) == (node_.op == Op::plugin), "misplaced plugin");
    expect(node_.attributes.index() == traits_of(node_.op).attributes.index(), "wrong attributes");
    const bool is_algorithm =
        node_.op == Op::sort || node_.op == Op::scan || node_.op == Op::scatter || node_.op == Op::suppress;
    for (const Node* input : inputs_) expect(!is_algorithm || !is_quantised(input->dtype), "the type is not supported");
    switch (node_.op) {
      case Op::input: return operands(0);
      case Op::constant: return constant();
      case Op::sizes:
        expect(product(node_.shape) == static_cast<std::int64_t>(node_.exprs.size()), "wrong element count");
        expect(node_.dtype == DType::i64, "sizes are int64");
        return operands(0, node_.exprs.size());
      case Op::iota: expect(rank_ == 1 && node_.dtype == DType::i64, "not an int64 vector"); return operands(0);
      case Op::map: return map();
      case Op::reshape:
        view(0, false);
        return equal(product(node_.shape), product(in().shape), "the element count changes");
      case Op::permute: return permute();
      case Op::broadcast: return broadcast();
      case Op::slice: return slice();
      case Op::window: return window();
      case Op::pad: return pad();
      case Op::concat: return concat();
      case Op::gather: expect(inputs_.size() >= 2, "no index"); return selection(node_, 1);
      case Op::copy: return copy();
      case Op::scatter: return scatter();
      case Op::update: operands(3); return scatter();
      case Op::reduce: return reduce();
      case Op::scan: return scan();
      case Op::sort: return sort();
      case Op::suppress: return suppress();
      case Op::pool_bins: return pool_bins();
      case Op::fft: return fft();
      case Op::matmul: return matmul();
      case Op::conv: return conv();
      case Op::attention: return attention();
      case Op::paged_attention: return paged_attention();
      case Op::measure:
        operands(1, 2);
        return expect(rank_ == 0 && in().rank() == 0 && in().dtype == DType::i64, "not an int64 scalar");
      case Op::control: return control();
      case Op::plugin: return plugin();
      case Op::result: return result();
      case Op::softmax:
      case Op::layer_norm:
      case Op::batch_norm: return normalisation();
    }
  }

 private:
  [[nodiscard]] const Node& in(std::size_t position = 0) const { return *inputs_[position]; }

  [[nodiscard]] std::string describe(std::string_view problem) const {
    const auto show = [this](const Node* node) {
      return format("{} {}", name_of(node->dtype), to_string(node->shape, symbols_));
    };
    return format("{} in the {} of {} to {}", problem, node_.op == Op::map ? name_of(node_.fn) : name_of(node_.op),
                  inputs_.empty() ? "nothing" : join(inputs_, " and ", show), show(&node_));
  }
  void expect(bool holds, std::string_view problem) const {
    if (!holds) throw Rejection(describe(problem));
  }
  void at_least_zero(const Expr& value, std::string_view problem) const {
    require_(value, [&] { return describe(problem); });
  }
  void equal(const Expr& a, const Expr& b, std::string_view problem = "sizes differ") const {
    if (a == b) return;
    at_least_zero(a - b, problem);
    at_least_zero(b - a, problem);
  }
  void has_shape(const Node& node, const Shape& shape) const {
    expect(node.shape.size() == shape.size(), "ranks differ");
    for (std::size_t axis = 0; axis < shape.size(); ++axis) equal(node.shape[axis], shape[axis]);
  }
  void same_shape(const Node& other) const { has_shape(node_, other.shape); }
  void operands(std::size_t inputs, std::size_t exprs = 0) const {
    expect(inputs_.size() == inputs && node_.exprs.size() == exprs, "wrong operand count");
  }
  void view(std::size_t exprs = 0, bool same_rank = true) const {
    operands(1, exprs);
    expect(node_.dtype == in().dtype && (!same_rank || in().shape.size() == rank_), "types or ranks differ");
  }
  void axis_in_range(std::int64_t axis, std::size_t rank) const {
    expect(axis >= 0 && static_cast<std::size_t>(axis) < rank, "an axis is out of range");
  }
  void positive_step(std::int64_t step) const {
    expect(step >= 1 && step <= kLongestStride, "a stride or dilation is out of range");
  }
  void ascending(const Ints& axes) const {
    for (const std::int64_t axis : axes) axis_in_range(axis, rank_);
    expect(std::ranges::adjacent_find(axes, std::greater_equal<>()) == axes.end(), "an axis is repeated");
  }
  /// `position` lies in [0, size), unless the node has no element to read it for.
  void inside(const Expr& position, const Expr& size, const Expr& count) const {
    for (const Expr& slack : {position, size - 1 - position}) {
      if (!slack.is_nonnegative()) at_least_zero(max(slack, -count), "a position is out of range");
    }
  }

  void constant() const {
    operands(0);
    expect(node_.data.data != nullptr && node_.data.dtype == node_.dtype && to_shape(node_.data.shape) == node_.shape,
           "wrong data");
  }

  void map() const {
    const Fn fn = node_.fn;
    operands(arity(fn));
    for (const Node* input : inputs_) same_shape(*input);
    if (fn == Fn::cast) return;
    if (fn == Fn::bitcast) return expect(size_of(node_.dtype) == size_of(in().dtype), "element sizes differ");
    if (fn == Fn::select) expect(in().dtype == DType::boolean, "the condition is not bool");
    const DType type = inputs_.back()->dtype;
    for (const Node* input : inputs_.subspan(fn == Fn::select ? 1 : 0)) {
      expect(is_float(type) ? compute_type(input->dtype) == compute_type(type) : input->dtype == type, "types differ");
    }
    expect(is_float(type) ? !needs_integers(fn) : !needs_floats(fn), "the type is not supported");
    expect(yields_bool(fn) ? node_.dtype == DType::boolean : compute_type(node_.dtype) == compute_type(type),
           "wrong result type");
  }

  void permute() const {
    view();
    const Ints& order = node_.as<attr::Permute>().order;
    expect(order.size() == rank_, "ranks differ");
    std::vector<bool> seen(rank_);
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      const std::int64_t source = order[axis];
      axis_in_range(source, rank_);
      expect(!seen[source], "an axis is repeated");
      seen[source] = true;
      equal(node_.shape[axis], in().shape[source]);
    }
  }

  void broadcast() const {
    view();
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      const Expr& from = in().shape[axis];
      const Expr& to = node_.shape[axis];
      if (from == to || from == 1) continue;
      at_least_zero(max(min(from - to, to - from), min(from - 1, 1 - from)), "sizes do not broadcast");
    }
  }

  void slice() const {
    view(rank_);
    const Ints& steps = node_.as<attr::Slice>().steps;
    expect(steps.size() == rank_, "ranks differ");
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      const Expr& start = node_.exprs[axis];
      const Expr& count = node_.shape[axis];
      if (start == 0 && steps[axis] == 1 && count == in().shape[axis]) continue;
      inside(start, in().shape[axis], count);
      inside(start + (count - 1) * steps[axis], in().shape[axis], count);
    }
  }

  void window() const {
    view(0, false);
    expect(in().shape.size() + 1 == rank_, "ranks differ");
    const auto& window = node_.as<attr::Window>();
    axis_in_range(window.axis, in().shape.size());
    positive_step(window.stride);
    positive_step(window.dilation);
    const auto axis = static_cast<std::size_t>(window.axis);
    for (std::size_t i = 0; i < in().shape.size(); ++i) {
      if (i != axis) equal(in().shape[i], node_.shape[i < axis ? i : i + 1]);
    }
    const Expr& count = node_.shape[axis];
    const Expr& size = node_.shape[axis + 1];
    const Expr last = (count - 1) * window.stride + (size - 1) * window.dilation;
    at_least_zero(max(in().shape[axis] - 1 - last, -min(count, size)), "the window does not fit");
  }

  void pad() const {
    operands(2, rank_);
    expect(in().shape.size() == rank_ && in(1).rank() == 0, "ranks differ");
    expect(in().dtype == node_.dtype && in(1).dtype == node_.dtype, "types differ");
  }

  void concat() const {
    operands(std::max<std::size_t>(inputs_.size(), 1));
    axis_in_range(node_.as<attr::Concat>().axis, rank_);
    const auto joined = static_cast<std::size_t>(node_.as<attr::Concat>().axis);
    Expr total;
    for (const Node* part : inputs_) {
      expect(part->dtype == node_.dtype && part->shape.size() == rank_, "types or ranks differ");
      for (std::size_t axis = 0; axis < rank_; ++axis) {
        if (axis != joined) equal(part->shape[axis], node_.shape[axis]);
      }
      total = total + part->shape[joined];
    }
    equal(total, node_.shape[joined]);
  }

  /// `selected` has the shape of the indices, which start at input `first`, followed by the axes that they leave.
  void selection(const Node& selected, std::size_t first) const {
    const std::size_t count = inputs_.size() - first;
    expect(count <= in().shape.size(), "there are more indices than axes");
    Shape shape = in(first).shape;
    for (const Node* index : inputs_.subspan(first)) {
      expect(index->dtype == DType::i64 && index->shape.size() == shape.size(), "indices differ in type or rank");
      for (std::size_t axis = 0; axis < shape.size(); ++axis) equal(index->shape[axis], shape[axis]);
    }
    shape.insert(shape.end(), in().shape.begin() + static_cast<std::ptrdiff_t>(count), in().shape.end());
    expect(selected.dtype == in().dtype && selected.shape.size() == shape.size(), "types or ranks differ");
    for (std::size_t axis = 0; axis < shape.size(); ++axis) equal(selected.shape[axis], shape[axis]);
  }

  void copy() const {
    view();
    const std::int64_t alignment = node_.as<attr::Copy>().row_alignment;
    expect(alignment >= 1 && alignment <= 1024, "bad alignment");
    same_shape(in());
  }

  void scatter() const {
    expect(inputs_.size() >= 3 && (node_.fn == Fn::cast || is_reduction(node_.fn)) && node_.dtype == in().dtype,
           "bad scatter");
    same_shape(in());
    selection(in(1), 2);
  }

  void reduce() const {
    operands(1);
    expect(
        is_reduction(node_.fn) && in().shape.size() == rank_ && compute_type(node_.dtype) == compute_type(in().dtype),
        "bad reduction");
    const Ints& axes = node_.as<attr::Reduce>().axes;
    ascending(axes);
    for (std::size_t axis = 0; axis < rank_; ++axis) {
      equal(node_.shape[axis],
            std::ranges::count(axes, static_cast<std::int64_t>(axis)) != 0 ? Expr(1) : in().shape[axis]);
    }
  }

  void scan() const {
    view();
    const std::int64_t group = node_.as<attr::Scan>().order.group;
    expect(rank_ >= 1 && is_reduction(node_.fn) && (group == 0 || group == kScanGroup), "bad scan");
    same_shape(in());
  }

  void sort() const {
    operands(1);
    expect(rank_ >= 1 && in().shape.size() == rank_ && node_.dtype == DType::i64, "bad sort");
    for (std::size_t axis = 0; axis + 1 < rank_; ++axis) equal(node_.shape[axis], in().shape[axis]);
    at_least_zero(in().shape.back() - node_.shape.back(), "more positions are wanted than there are");
  }

  void suppress() const {
    operands(5);
    expect(rank_ == 3 && in().rank() == 3 && node_.dtype == DType::i64, "bad suppression");
    has_shape(in(), {node_.shape[0], in().shape[1], 4});
    has_shape(in(1), {node_.shape[0], node_.shape[1], in().shape[1]});
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      expect(i == 2 ? in(i).dtype == DType::i64 : compute_type(in(i).dtype) == DType::f32, "the type is not supported");
      expect(i < 2 || in(i).rank() == 0, "a limit is not a scalar");
    }
  }

  void pool_bins() const {
    operands(3);
    expect(rank_ == 4 && in().rank() == 4 && (node_.fn == Fn::add || node_.fn == Fn::max), "bad pooling");
    expect(node_.dtype == DType::f32 || node_.dtype == DType::f64, "the type is not supported");
    expect(in().dtype == node_.dtype && in(1).dtype == DType::i64 && in(2).dtype == node_.dtype, "types differ");
    equal(in().shape[3], node_.shape[3]);
    has_shape(in(1), {node_.shape[0]});
    has_shape(in(2), {node_.shape[0], 2, 3});
  }

  void fft() const {
    view();
    expect(rank_ >= 2 && node_.dtype == DType::f64, "bad transform");
    Shape shape = in().shape;
    const Expr parts = std::exchange(shape[rank_ - 2], 2);
    expect(parts == 1 || parts == 2, "the signal is neither real nor complex");
    has_shape(node_, shape);
  }

  void contraction_types() const {
    const DType operand = in().dtype;
    const bool is_exact = is_quantised_integer(operand);
    // An FMA sum widens its operands anyway, so a schedule may widen one ahead of it.
    const bool is_widened = operand == DType::f32 && is_half(in(1).dtype);
    expect(inputs_.size() > 2 || is_widened || in(1).dtype == (is_exact ? kQInt8 : operand), "types differ");
    const SumOrder& order = sum_order_of(node_);
    // Scheduling widens the operands of a short sum of integers, which FMAs then add exactly.
    const bool is_result =
        node_.dtype == DType::i32 ? is_exact || operand == DType::f32 : compute_type(node_.dtype) == DType::f32;
    expect(compute_type(operand) == DType::f32 && is_result, "the type is not supported");
    const bool suits_tensor_cores = is_half(operand) || operand == kFloat8 || (order.allows_tf32 && !is_exact);
    expect(order.summation == Summation::fma || (order.summation == Summation::exact ? is_exact : suits_tensor_cores),
           "bad summation");
    chain_length(order.chain_length);
  }

  /// Kernels take whole steps of up to 64 terms.
  void chain_length(std::int64_t length) const {
    expect(length >= 64 && length <= 4096 && length % 64 == 0, "the length of a chain is not supported");
  }

  void matmul() const {
    operands(inputs_.size() > 2 ? 4 : 2);
    contraction_types();
    const Shape& a = in().shape;
    const Shape& b = in(1).shape;
    expect(rank_ >= 2 && a.size() == rank_ && (b.size() == 2 || b.size() == rank_), "ranks differ");
    for (std::size_t axis = 0; axis + 1 < rank_; ++axis) equal(a[axis], node_.shape[axis]);
    for (std::size_t axis = 0; axis + 2 < b.size(); ++axis) equal(b[axis], node_.shape[axis]);
    equal(b.back(), node_.shape.back());
    if (inputs_.size() > 2) return weight_blocks();
    equal(a.back(), b[b.size() - 2], "the summed sizes differ");
  }

  void weight_blocks() const {
    const std::size_t rank = in(1).shape.size();
    expect(in(1).dtype == DType::u8 && !is_quantised(in().dtype) && (rank == 2 || in(1).shape[0] == 1), "bad codes");
    for (const Node* parameter : inputs_.subspan(2)) {
      expect(parameter->dtype == in().dtype && parameter->shape.size() == rank, "types or ranks differ");
      has_shape(*parameter, in(2).shape);
    }
    equal(in(2).shape.back(), node_.shape.back());
    const auto terms_of = [&](const Node& operand) { return operand.shape[rank - 2].constant().value_or(0); };
    const std::int64_t terms = in().shape.back().constant().value_or(0), blocks = terms_of(in(2));
    expect(terms > 0 && blocks > 0 && terms % (blocks * kShortestWeightBlock) == 0, "bad blocks");
    expect(terms == terms_of(in(1)) || terms == 2 * terms_of(in(1)), "the summed sizes differ");
  }

  void conv() const {
    expect(rank_ >= 3, "there is no spatial axis");
    const std::size_t spatial = rank_ - 2;
    operands(2, spatial);
    contraction_types();
    const auto& conv = node_.as<attr::Conv>();
    expect(conv.strides.size() == spatial && conv.dilations.size() == spatial, "ranks differ");
    positive_step(conv.groups);
    for (const std::int64_t stride : conv.strides) positive_step(stride);
    for (const std::int64_t dilation : conv.dilations) positive_step(dilation);
    expect(in().shape.size() == rank_ && in(1).shape.size() == rank_, "ranks differ");
    const std::optional<Ints> filter = static_sizes(in(1).shape);
    expect(filter.has_value(), "the filter's shape is not fixed");
    const std::int64_t groups = conv.groups;
    expect(in(1).shape[0].constant().value_or(0) % groups == 0, "the groups do not divide the filters");
    equal(in().shape.back(), in(1).shape.back() * groups, "the channel counts differ");
    equal(in().shape[0], node_.shape[0]);
    equal(in(1).shape[0], node_.shape.back());
  }

  void attention() const {
    operands(std::clamp<std::size_t>(inputs_.size(), 3, 7));
    expect(rank_ >= 2 && compute_type(node_.dtype) == DType::f32, "bad attention");
    const auto& attributes = node_.as<attr::Attention>();
    const AttentionOrder& order = attributes.order;
    const bool widened = order.summation == Summation::fma && in().dtype == DType::f32;
    expect(widened || in().dtype == node_.dtype, "types differ");
    for (std::size_t i = 0; i < inputs_.size(); ++i) {
      expect(in(i).shape.size() == rank_, "ranks differ");
      expect(i >= 3 || in(i).dtype == in().dtype, "types differ");
      for (std::size_t axis = 0; axis + 2 < rank_; ++axis) equal(in(i).shape[axis], node_.shape[axis]);
    }
    const std::size_t row = rank_ - 2;
    equal(in().shape[row], node_.shape[row]);
    equal(in().shape.back(), in(1).shape.back());
    equal(in(1).shape[row], in(2).shape[row]);
    equal(in(2).shape.back(), node_.shape.back());
    expect(attributes.cap == 0 || fits_attention_cap(attributes.cap), "the soft cap is not supported");
    if (order.key_block != kUndecidedKeyBlock) key_blocks(order);
    chain_length(order.chain_length);
    attention_mask(node_.shape[row], in(1).shape[row]);
  }

  void key_blocks(const AttentionOrder& order) const {
    expect(fits_attention(in().shape.back()) && fits_attention(node_.shape.back()), "the head size is not supported");
    const bool is_wide = max(in().shape.back(), node_.shape.back()).bounds().high > 128;
    expect(order.key_block == 64 || (order.key_block == 128 && !is_wide), "the block of keys is not supported");
    expect(order.segment >= 0 && order.segment <= 1 << 20 && order.segment % order.key_block == 0, "bad segment");
  }

  void paged_attention() const {
    constexpr std::int64_t kLargestHead = 256, kLargestGroup = 128, kMostKeys = 1 << 29;
    operands(6, 1);
    expect(rank_ == 3 && in(1).rank() == 4 && in(3).rank() == 2, "ranks differ");
    expect(compute_type(node_.dtype) == DType::f32, "bad attention");
    for (std::size_t i = 0; i < inputs_.size(); ++i)
      expect(in(i).dtype == (i < 3 ? node_.dtype : DType::i32), "types differ");
    const Shape &cache = in(1).shape, &table = in(3).shape;
    same_shape(in());
    has_shape(in(2), cache);
    has_shape(in(4), {table[0]});
    has_shape(in(5), {table[0]});
    const std::int64_t heads = node_.shape[1].constant().value_or(0), size = node_.shape[2].constant().value_or(0);
    const std::int64_t shared = cache[2].constant().value_or(0);
    expect(size > 0 && size <= kLargestHead && size % 8 == 0 && cache[3] == size,
           "the heads' size is not a fixed multiple of 8, up to 256");
    expect(shared > 0 && heads > 0 && heads % shared == 0 && heads / shared <= kLargestGroup,
           "the heads do not make fixed groups of up to 128");
    expect(cache[1].constant().value_or(0) > 0, "the pages have no fixed size");
    const std::int64_t window = node_.exprs[0].constant().value_or(-1);
    expect(window >= 0 && window <= kMostKeys, "the window is out of range");
    for (const Expr& count : {cache[0], table[0], table[1]}) at_least_zero(count - 1, "there is no page");
    at_least_zero(kMostKeys - max(table[1] * cache[1], node_.shape[0]), "there are more than 2^29 keys or tokens");
    const auto& attributes = node_.as<attr::Attention>();
    expect(attributes.cap == 0 || fits_attention_cap(attributes.cap), "the soft cap is not supported");
    expect(!attributes.nan_guard && !attributes.empty_guard && attributes.order.chain_length == kLargestHead,
           "bad attention");
    key_blocks(attributes.order);
  }

  void attention_mask(const Expr& queries, const Expr& keys) const {
    int biases = 0;
    for (const Node* input : inputs_.subspan(3)) {
      const bool is_bias = compute_type(input->dtype) == DType::f32;
      expect(is_bias ? ++biases <= 2
                     : input->dtype == DType::i64 || input->dtype == DType::u8 || input->dtype == DType::f64,
             "types differ");
      const auto size = [&](const Expr& count) {
        return is_bias ? count : input->dtype == DType::u8 ? ceildiv(count, kSurveyCell) : Expr(1);
      };
      equal(input->shape[rank_ - 2], size(queries));
      equal(input->shape.back(), size(keys));
    }
  }

  void control() const {
    const auto& control = node_.as<attr::Control>();
    const bool branch = !control.is_loop;
    const auto stacked = static_cast<std::size_t>(control.stacked);
    const std::size_t counts = control.is_counted ? 1 : 0;
    expect(control.is_counted || (!inputs_.empty() && in().dtype == DType::boolean && in().rank() == 0),
           "the condition is not a bool scalar");
    expect(node_.bodies.size() == (branch ? 2U : 1U), "wrong number of bodies");
    expect(!branch || (stacked == 0 && !control.is_counted), "wrong attributes");
    const auto alike = [](const Node& a, const Node& b) { return a.dtype == b.dtype && a.rank() == b.rank(); };
    const std::span<const Node* const> arguments = inputs_.subspan(branch ? 1 : 0);
    const Graph& first = *node_.bodies[0];
    for (const std::shared_ptr<const Graph>& body : node_.bodies) {
      const std::size_t outputs = body->outputs.size();
      expect(body->inputs.size() == arguments.size() + counts && outputs == first.outputs.size(),
             "a body has the wrong number of inputs or outputs");
      expect(branch || (stacked < outputs + counts && outputs - stacked <= arguments.size()),
             "a body has the wrong number of outputs");
      for (std::size_t i = 0; i < arguments.size(); ++i) {
        expect(alike((*body)[body->inputs[i].id], *arguments[i]), "a body's input has another type or rank");
      }
      for (std::size_t i = stacked; i < outputs; ++i) {
        expect(alike((*body)[body->outputs[i].id], branch ? first[first.outputs[i].id] : *arguments[i - stacked]),
               "a result changes its type or rank");
      }
    }
    std::size_t dimensions = counts + stacked;
    for (const Port& output : first.outputs) dimensions += first[output.id].shape.size();
    expect(node_.exprs.size() == dimensions, "wrong number of result sizes");
    if (control.is_counted) counted_loop();
  }

  void counted_loop() const {
    const auto& control = node_.as<attr::Control>();
    const Graph& body = *node_.bodies[0];
    const Node& turn = body[body.inputs.back().id];
    expect(turn.dtype == DType::i64 && turn.rank() == 0, "the turn is not an int64 scalar");
    expect(control.symbols.empty(), "wrong attributes");
    for (const Expr& size : node_.exprs) at_least_zero(size, "a size is negative");
    for (std::int64_t i = 0; i < std::ssize(body.outputs); ++i) {
      const Shape shape = result_shape(node_, i);
      expect(i < control.stacked ? shape[0] == node_.exprs[0] : shape == in(i - control.stacked).shape, "sizes differ");
    }
  }

  void plugin() const {
    const PluginCall& call = *node_.plugin;
    expect(!call.types.empty() && call.types.size() == call.ranks.size(), "a plugin has no results");
    std::size_t dimensions = 0;
    for (const std::int64_t rank : call.ranks) {
      expect(static_cast<std::size_t>(rank) <= kHighestRank, "a result has too many axes");
      dimensions += static_cast<std::size_t>(rank);
    }
    operands(inputs_.size(), dimensions);
    for (const Expr& size : node_.exprs) at_least_zero(size, "a size is negative");
  }

  void result() const {
    operands(1);
    const std::int64_t position = node_.as<attr::Position>().index;
    if (in().op == Op::plugin) {
      axis_in_range(position, in().plugin->types.size());
      expect(node_.dtype == in().plugin->types[position], "types differ");
    } else {
      const Graph& body = *in().bodies[0];
      axis_in_range(position, body.outputs.size());
      expect(node_.dtype == body[body.outputs[position].id].dtype, "types differ");
    }
    expect(node_.shape == result_shape(in(), position), "sizes differ");
  }

  void normalisation() const {
    expect(!inputs_.empty() && rank_ >= (node_.op == Op::batch_norm ? 2U : 1U), "there are too few axes");
    same_shape(in());
    for (const Node* input : inputs_) {
      expect(is_float(input->dtype) && compute_type(input->dtype) == compute_type(node_.dtype), "types differ");
    }
    if (node_.op == Op::softmax) return operands(1);
    if (node_.op == Op::layer_norm) {
      expect(inputs_.size() <= 3, "wrong operand count");
      for (const Node* input : inputs_) same_shape(*input);
      return ascending(node_.as<attr::LayerNorm>().axes);
    }
    operands(5);
    for (const Node* vector : inputs_.subspan(1)) {
      expect(vector->rank() == 1, "a parameter is not a vector");
      equal(vector->shape[0], node_.shape[1]);
    }
  }

  const Node& node_;
  std::span<const Node* const> inputs_;
  std::span<const std::string> symbols_;
  const RequirementSink& require_;
  std::size_t rank_;
};

}  // namespace

void check_node(const Node& node, std::span<const Node* const> inputs, std::span<const std::string> symbols,
                const RequirementSink& require) {
  Checker(node, inputs, symbols, require).run();
}

}  // namespace isobit::ir
