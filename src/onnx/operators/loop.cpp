#include <algorithm>
#include <exception>

#include "base/errors.hpp"
#include "base/limits.hpp"
#include "onnx/operators.hpp"
#include "ops/layout.hpp"

namespace isobit::onnx {
namespace {

constexpr std::int64_t kMostUnrolled = 1 << 12;

std::optional<std::int64_t> known_scalar(Value x) {
  const std::optional<Shape> known = known_elements(reshape(x, {}));
  return known ? known->front().constant() : std::nullopt;
}

/// A Loop node. Its body takes the iteration, the condition and the carried values, and returns the condition, the
/// carried values and the slices to stack.
class Loop {
 public:
  explicit Loop(const Call& c) : c_(c), body_(c.graph("body")) {
    if (!c.has_input(0) && !c.has_input(1))
      reject("the loop has neither a trip count nor a condition, and would never end");
    if (c.items().size() > 2) carried_.assign(c.items().begin() + 2, c.items().end());
    if (body_.outputs.size() <= carried_.size()) reject("the loop's body has too few outputs");
  }

  /// Sequences and optionals exist only while the model is read, so a loop that carries them is unrolled if it can be.
  [[nodiscard]] Items translate() {
    const bool only_tensors =
        std::ranges::all_of(carried_, [](const Item& item) { return std::holds_alternative<Value>(item); });
    if (std::optional<Items> results = only_tensors ? std::nullopt : unrolled()) return *results;
    return rolled();
  }

 private:
  Items run_body(ops::Body* body, Value iteration, Items carried) const {
    carried.insert(carried.begin(), {iteration, ops::full(iteration.builder(), DType::boolean, {}, 1)});
    return body != nullptr ? Scope(c_.scope(), body, iteration).run(body_, carried)
                           : c_.scope().run_inlined(body_, carried, iteration);
  }

  [[nodiscard]] std::optional<Items> unrolled() const {
    const std::int64_t count = c_.has_input(0) ? known_scalar(c_.input(0)).value_or(0) : 0;
    if (count < 1 || count > kMostUnrolled) return std::nullopt;
    OptionalValue proceed = c_.optional_input(1);
    Items carried = carried_;
    std::vector<Values> slices(body_.outputs.size() - 1 - carried.size());
    const double& expanded = c_.scope().translation().expanded_nodes;
    for (std::int64_t i = 0; i < count; ++i) {
      if (proceed && known_scalar(*proceed) != 1) return std::nullopt;
      const double before = expanded;
      for (Item& item : carried) {
        if (auto* value = std::get_if<Value>(&item)) *value = inlined_parameter(inlined_result(*value));
      }
      const Items results = run_body(nullptr, inlined_parameter(ops::full(c_.builder(), DType::i64, {}, i)), carried);
      if (proceed) proceed = as_tensor(results[0]);
      // Looking ahead refuses nested loops at once, and not after all the work that the limit allows.
      if (!proceed || known_scalar(*proceed) == 1)
        kExpandedNodeLimit.check(before + (expanded - before) * static_cast<double>(count - i));
      std::copy_n(results.begin() + 1, carried.size(), carried.begin());
      for (std::size_t k = 0; k < slices.size(); ++k) slices[k].push_back(as_tensor(results[1 + carried.size() + k]));
    }
    for (const Values& parts : slices) carried.emplace_back(stack(parts, 0));
    for (Item& item : carried) item = with_each_tensor(std::move(item), ops::inlined_result);
    return carried;
  }

  /// What the body appends to a carried sequence becomes one more slice. If its shape may vary, the slice holds only
  /// the shape, and the elements go onto a pile that is carried after the tensors.
  ops::Step step(ops::Body& body, Value iteration, const Values& state) {
    Items inputs(carried_.size());
    auto next = state.begin();
    for (std::size_t i = 0; i < carried_.size(); ++i) {
      if (std::holds_alternative<Value>(carried_[i])) {
        inputs[i].emplace<Value>(*next++);
      } else {
        inputs[i].emplace<Sequence>().carried_as = &carried_[i];
      }
    }
    const Items results = run_body(&body, iteration, inputs);
    ops::Step made;
    Values piles;
    if (c_.has_input(1)) made.proceed = as_tensor(results[0]);
    for (std::size_t i = 0; i < carried_.size(); ++i) {
      if (std::holds_alternative<Value>(carried_[i])) {
        made.state.push_back(as_tensor(results[1 + i]));
        continue;
      }
      const auto* sequence = std::get_if<Sequence>(&results[1 + i]);
      if (sequence == nullptr || sequence->carried_as != &carried_[i] || sequence->tensors.empty())
        refuse_reading_a_carried_sequence();
      const auto sizes = shared_sizes(body, sequence->tensors);
      const auto varying = std::ranges::find(sizes, std::optional<Expr>());
      if (const auto pile = piles_.find(i); pile != piles_.end()) {
        pile->second.sizes = sizes;
        const ops::Ragged appended = ragged_of(sequence->tensors, pile->second.leading);
        piles.push_back(next->sibling(body.builder().concat({next->id(), appended.elements.id()}, 0)));
        ++next;
        made.slices.push_back(appended.shapes);
      } else if (varying == sizes.end()) {
        made.slices.push_back(stack(sequence->tensors, 0));
      } else {
        const std::optional<ops::Ragged>& before = std::get<Sequence>(carried_[i]).ragged;
        const auto leading = static_cast<int>(varying - sizes.begin());
        piles_[i] = {sequence->tensors[0].dtype(), before ? before->leading : leading, sizes};
        throw NewPile();
      }
    }
    made.state.insert(made.state.end(), piles.begin(), piles.end());
    for (std::size_t i = 1 + carried_.size(); i < results.size(); ++i) made.slices.push_back(as_tensor(results[i]));
    return made;
  }

  /// In the sizes around the loop, where all tensors have the same one in every turn.
  static std::vector<std::optional<Expr>> shared_sizes(const ops::Body& body, const Values& tensors) {
    std::vector<std::optional<Expr>> sizes;
    for (int axis = 0; axis < tensors[0].rank(); ++axis) {
      const Expr& size = tensors[0].size(axis);
      const bool is_shared = std::ranges::all_of(tensors, [&](Value x) { return x.size(axis) == size; });
      sizes.push_back(is_shared ? body.outside(size) : std::nullopt);
    }
    return sizes;
  }

  ops::Step build_loop() {
    for (;;) {
      Values start;
      for (const Item& item : carried_) {
        if (!std::holds_alternative<Sequence>(item)) start.push_back(as_tensor(item));
      }
      for (const auto& [position, pile] : piles_) start.push_back(ops::full(c_.builder(), pile.dtype, {0}, 0));
      try {
        return ops::loop(
            c_.optional_input(1).value_or(ops::full(c_.builder(), DType::boolean, {}, 1)), c_.optional_input(0), start,
            [this](ops::Body& body, Value iteration, const Values& state) { return step(body, iteration, state); });
      } catch (const NewPile&) {
        continue;
      }
    }
  }

  [[nodiscard]] Items rolled() {
    const ops::Step done = build_loop();
    Items results;
    auto state = done.state.begin();
    auto elements = done.state.end() - std::ssize(piles_);
    auto slice = done.slices.begin();
    for (const Item& item : carried_) {
      const auto* before = std::get_if<Sequence>(&item);
      if (before == nullptr) {
        results.emplace_back(*state++);
        continue;
      }
      const Value appended = reshape_axes(*slice, 0, 2, {slice->size(0) * slice->size(1)});
      ++slice;
      const auto pile = piles_.find(results.size());
      results.emplace_back(followed_by(
          *before, pile == piles_.end() ? Sequence{.stacked = appended}
                                        : Sequence{.ragged = make_ragged(*elements++, appended, pile->second.sizes,
                                                                         pile->second.leading)}));
    }
    results.insert(results.end(), slice, done.slices.end());
    return results;
  }

  static Sequence followed_by(const Sequence& front, const Sequence& back) {
    if (front.is_list() && front.tensors.empty()) return back;
    if (back.stacked && !front.is_ragged()) {
      const Value stacked = front.as_stack();
      if (stacked.sizes(1, stacked.rank()) == back.stacked->sizes(1, back.stacked->rank()))
        return {.stacked = ops::concat({stacked, *back.stacked}, 0)};
    }
    const ops::Ragged first = front.as_ragged(back.ragged ? back.ragged->leading : 0);
    return {.ragged = joined(first, back.as_ragged(first.leading))};
  }

  struct Pile {
    DType dtype;
    int leading;
    std::vector<std::optional<Expr>> sizes;
  };
  /// The body must be built again, with one more carried value.
  struct NewPile : std::exception {};

  const Call& c_;
  const proto::Graph& body_;
  Items carried_;
  /// By the position of their sequences in `carried_`.
  std::map<std::size_t, Pile> piles_;
};

}  // namespace

void add_loop(OperatorTable& table) {
  table.add(
      "Loop", [](const Call& c) { return Loop(c).translate(); },
      "Carried tensors may change their sizes, but not their rank. A run fails if scanned outputs change their shape. "
      "Tensors that it appends to a sequence may, and then each turn copies the earlier ones.");
}

}  // namespace isobit::onnx
