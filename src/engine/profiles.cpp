#include "engine/profiles.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/text.hpp"
#include "canonical/passes.hpp"
#include "ir/variants.hpp"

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
          "shapes gives input '{}' the shape {}, but the model declares {}. Match its rank and its fixed sizes: this "
          "file takes no others.",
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
           join(ir::visible_inputs(graph), ", ", [](const ir::Port& input) { return input.name; }));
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

/// By ratios, since kernels that suit 64 rows suit 128 better than they suit 1. An input that is left out is far off.
double distance(const schedule::Plan& plan, const Profile& profile, std::span<const Tensor> inputs) {
  constexpr double kLeftOut = 100;
  double sum = 0;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const auto range = profile.find(plan.inputs[i].name);
    for (std::size_t axis = 0; axis < inputs[i].shape.size(); ++axis) {
      if (plan.inputs[i].shape[axis].constant()) continue;
      const auto logarithm = [&](const Ints& shape) {
        return std::log(std::max(static_cast<double>(shape[axis]), 0.5));
      };
      sum += range == profile.end() ? kLeftOut : std::abs(logarithm(range->second.opt) - logarithm(inputs[i].shape));
    }
  }
  return sum;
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

bool declares(const ir::Graph& graph, const std::vector<Profile>& profiles) {
  try {
    for (const Profile& profile : profiles) bounds_in(graph, profile);
    return true;
  } catch (const Error&) {
    return false;
  }
}

bool guards_may_hold(const ir::Graph& variant, const Profile& profile) {
  const auto is_guard = [](const ir::Requirement& requirement) { return requirement.message == ir::kGuard; };
  if (std::ranges::none_of(variant.requirements, is_guard) || !declares(variant, {profile})) return true;
  const std::map<int, Bounds> bounds = bounds_in(variant, profile);
  const auto narrowed = [&](const Atom& symbol) -> std::optional<Expr> {
    if (const auto found = bounds.find(symbol.id); found != bounds.end()) return Expr::symbol(symbol.id, found->second);
    return std::nullopt;
  };
  return std::ranges::all_of(variant.requirements, [&](const ir::Requirement& requirement) {
    return !is_guard(requirement) || requirement.nonnegative.substitute(narrowed).bounds().high >= 0;
  });
}

TypicalSizes typical_sizes(const schedule::Plan& plan, const Profile& profile) {
  std::vector<bool> is_input(plan.symbols.size());
  TypicalSizes typical{.symbols = Ints(plan.symbols.size(), 1)};
  for (const schedule::PortPlan& input : plan.inputs) {
    const bool given = profile.contains(input.name);
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      const Atom* symbol = input.shape[axis].variable();
      if (symbol == nullptr || (!given && is_input[symbol->id])) continue;
      // One sample: a sentence, an image or a small volume.
      const std::int64_t guess = axis == 0                             ? 1
                                 : input.shape.size() <= 3             ? 128
                                 : input.shape.size() == 4 && axis > 1 ? 224
                                                                       : 16;
      typical.symbols[symbol->id] =
          std::clamp(given ? profile.at(input.name).opt[axis] : guess, symbol->bounds.low, symbol->bounds.high);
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

Ints typical_symbols_in(const schedule::Control& loop, std::span<const std::int64_t> outer) {
  const schedule::Plan& body = *loop.bodies[0];
  Profile profile;
  for (std::size_t i = 0; i < body.inputs.size(); ++i) {
    if (outer.empty() && !static_sizes(loop.argument_shapes[i])) return {};
    profile[body.inputs[i].name].opt = evaluate(loop.argument_shapes[i], outer);
  }
  TypicalSizes typical = typical_sizes(body, profile);
  typical.symbols[body.turn] = 0;
  return typical.valid ? typical.symbols : Ints{};
}

std::size_t choose_profile(const schedule::Plan& plan, const std::vector<Profile>& profiles,
                           std::span<const Tensor> inputs) {
  const auto refused_by = [&](const Profile& profile) {
    std::size_t i = 0;
    for (; i < inputs.size(); ++i) {
      const auto range = profile.find(plan.inputs[i].name);
      if (range != profile.end() && !takes(range->second, inputs[i].shape)) break;
    }
    return i;
  };
  if (profiles.empty() || (profiles.size() == 1 && refused_by(profiles[0]) == inputs.size())) return 0;
  std::optional<std::size_t> nearest;
  double least = std::numeric_limits<double>::infinity();
  for (std::size_t i = 0; i < profiles.size(); ++i) {
    if (refused_by(profiles[i]) != inputs.size()) continue;
    if (const double away = distance(plan, profiles[i], inputs); away < least) {
      least = away;
      nearest = i;
    }
  }
  if (nearest) return *nearest;
  fail("the inputs are outside the engine's shape profile: {}. Build again with shapes that include them.",
       join(profiles, "; ", [&](const Profile& profile) {
         const std::size_t i = refused_by(profile);
         const ShapeRange& range = profile.at(plan.inputs[i].name);
         return format("input '{}' has the shape {}, and a profile takes {} to {}", plan.inputs[i].name,
                       to_string(inputs[i].shape), to_string(range.min), to_string(range.max));
       }));
}

}  // namespace isobit::engine
