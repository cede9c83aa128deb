#include "engine/profiles.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "canonical/passes.hpp"

namespace isobit::engine {
namespace {

void check_range(const std::string& name, const ShapeRange& range, const Shape& shape,
                 std::span<const std::string> symbols) {
  for (const Ints* sizes : {&range.min, &range.opt, &range.max}) {
    bool fits = sizes->size() == shape.size();
    for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
      const Bounds allowed = shape[axis].bounds();
      fits = (*sizes)[axis] >= allowed.low && (*sizes)[axis] <= allowed.high;
    }
    if (!fits) {
      fail(
          "shapes gives input '{}' the shape {}, but the model declares {}. Match its rank and its fixed sizes, or "
          "export it with dynamic axes.",
          name, to_string(*sizes), to_string(shape, symbols));
    }
  }
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (range.min[axis] > range.opt[axis] || range.opt[axis] > range.max[axis]) {
      fail("shapes gives input '{}' min {}, opt {} and max {}. Each size must satisfy min <= opt <= max.", name,
           to_string(range.min), to_string(range.opt), to_string(range.max));
    }
  }
}

std::map<int, Bounds> bounds_in(const ir::Graph& graph, const Profile& profile) {
  std::map<int, Bounds> bounds;
  for (const auto& [name, range] : profile) {
    const auto port = std::ranges::find(graph.inputs, name, &ir::Port::name);
    if (port == graph.inputs.end()) {
      fail("shapes names '{}', which is not an input. The model's inputs are: {}.", name,
           join(graph.inputs, ", ", [](const ir::Port& input) { return input.name; }));
    }
    const Shape& shape = graph[port->id].shape;
    check_range(name, range, shape, graph.symbols);
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const Atom* symbol = shape[axis].variable();
      if (symbol == nullptr) continue;
      Bounds& shared = bounds.try_emplace(symbol->id, symbol->bounds).first->second;
      shared = {std::max(shared.low, range.min[axis]), std::min(shared.high, range.max[axis])};
      if (shared.low > shared.high) {
        fail(
            "shapes gives the dimension '{}' of input '{}' a range that another input excludes. Give a shared "
            "dimension one range.",
            graph.symbols[symbol->id], name);
      }
    }
  }
  return bounds;
}

bool takes(const ShapeRange& range, const Ints& shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] < range.min[axis] || shape[axis] > range.max[axis]) return false;
  }
  return true;
}

}  // namespace

ir::Graph narrow_to_profiles(const ir::Graph& graph, const std::vector<Profile>& profiles) {
  std::vector<std::map<int, Bounds>> all;
  all.reserve(profiles.size());
  for (const Profile& profile : profiles) all.push_back(bounds_in(graph, profile));
  if (all.empty()) return graph;
  try {
    return canonical::substitute_symbols(graph, [&](const Atom& symbol) -> std::optional<Expr> {
      Bounds hull{kLargestSize, 0};
      for (const std::map<int, Bounds>& bounds : all) {
        const auto found = bounds.find(symbol.id);
        if (found == bounds.end()) return std::nullopt;
        hull = {std::min(hull.low, found->second.low), std::max(hull.high, found->second.high)};
      }
      return Expr::symbol(symbol.id, hull);
    });
  } catch (const Error& error) {
    fail("the model cannot take the sizes in shapes: {}. Give sizes that it can.", error.what());
  }
}

TypicalSizes typical_sizes(const schedule::Plan& plan, const std::vector<Profile>& profiles) {
  std::vector<bool> is_input(plan.symbols.size());
  TypicalSizes typical{.symbols = Ints(plan.symbols.size(), 1)};
  for (const schedule::PortPlan& input : plan.inputs) {
    const bool given = !profiles.empty() && profiles[0].contains(input.name);
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      const Atom* symbol = input.shape[axis].variable();
      if (symbol == nullptr || (!given && is_input[symbol->id])) continue;
      // One sample: a sentence, an image or a small volume.
      const std::int64_t guess = axis == 0                             ? 1
                                 : input.shape.size() <= 3             ? 128
                                 : input.shape.size() == 4 && axis > 1 ? 224
                                                                       : 16;
      typical.symbols[symbol->id] =
          std::clamp(given ? profiles[0].at(input.name).opt[axis] : guess, symbol->bounds.low, symbol->bounds.high);
      typical.guessed = typical.guessed || (!given && symbol->bounds.high == kLargestSize);
      is_input[symbol->id] = true;
    }
  }
  for (const ir::Requirement& requirement : plan.requirements) {
    bool known = true;
    requirement.nonnegative.for_each_variable([&](const Atom& symbol) { known = known && is_input[symbol.id]; });
    if (known && requirement.nonnegative.evaluate(typical.symbols) < 0) typical.valid = false;
  }
  return typical;
}

void check_profiles(const schedule::Plan& plan, const std::vector<Profile>& profiles, std::span<const Tensor> inputs) {
  const auto refused_by = [&](const Profile& profile) {
    std::size_t i = 0;
    for (; i < inputs.size(); ++i) {
      const auto range = profile.find(plan.inputs[i].name);
      if (range != profile.end() && !takes(range->second, inputs[i].shape)) break;
    }
    return i;
  };
  if (profiles.empty() ||
      std::ranges::any_of(profiles, [&](const Profile& profile) { return refused_by(profile) == inputs.size(); }))
    return;
  fail("the inputs are outside the engine's shape profile: {}. Build again with shapes that include them.",
       join(profiles, "; ", [&](const Profile& profile) {
         const std::size_t i = refused_by(profile);
         const ShapeRange& range = profile.at(plan.inputs[i].name);
         return format("input '{}' has the shape {}, and a profile takes {} to {}", plan.inputs[i].name,
                       to_string(inputs[i].shape), to_string(range.min), to_string(range.max));
       }));
}

}  // namespace isobit::engine
