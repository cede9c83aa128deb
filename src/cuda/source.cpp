#include "cuda/source.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "base/text.hpp"
#include "math/element.hpp"

namespace isobit::cuda {
namespace {

/// Positions up to here are computed in 32 bits, with room for a tile that hangs over the end.
constexpr std::int64_t kNarrowLimit = std::int64_t{1} << 30;

bool is_narrow(const Expr& expr) { return expr.bounds().low >= -kNarrowLimit && expr.bounds().high <= kNarrowLimit; }

/// "isobit_product_wgmma_Nx64_over_3x3x64_add_max": the template, the sizes with N for an open one, and the first
/// functions of the program.
std::string function_name(std::string_view header, const schedule::Kernel& kernel) {
  constexpr std::size_t kMostFunctions = 4;
  const auto sizes_text = [](Shape sizes) {
    std::erase(sizes, Expr(1));
    return sizes.empty() ? "1"
                         : join(sizes, "x", [](const Expr& size) { return size.constant() ? to_string(size) : "N"; });
  };
  std::string name = format("isobit_{}_{}", header, sizes_text(kernel.extents));
  if (kernel.is<schedule::Contraction>()) {
    Shape terms = to_shape(kernel.as<schedule::Contraction>().taps);
    terms.push_back(kernel.as<schedule::Contraction>().channels);
    name += "_over_" + sizes_text(terms);
  }
  if (kernel.is<schedule::Attention>()) name += "_over_" + sizes_text({kernel.as<schedule::Attention>().keys});
  std::vector<ir::Fn> functions;
  for (const schedule::Instruction& instruction : kernel.program) {
    const bool is_news = instruction.fn != ir::Fn::cast && std::ranges::count(functions, instruction.fn) == 0;
    if (is_news && functions.size() < kMostFunctions) functions.push_back(instruction.fn);
  }
  for (const ir::Fn fn : functions) name += format("_{}", name_of(fn));
  return name;
}

}  // namespace

std::string_view element_name(DType dtype) {
#define ISOBIT_NAME(Element) #Element,
  static constexpr std::array<std::string_view, kInnerTypeCount> kNames{ISOBIT_ELEMENTS(ISOBIT_NAME)};
#undef ISOBIT_NAME
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string_view value_name(DType dtype) {
  const DType wide = compute_type(dtype);
  return wide == DType::f32 ? "float" : wide == DType::f64 ? "double" : wide == DType::u64 ? "u64" : "i64";
}

std::string literal_text(const Tensor& value) {
  switch (compute_type(value.dtype)) {
    case DType::f32: {
      const float real = value.dtype == DType::f32 ? *value.as<float>() : static_cast<float>(real_at(value, 0));
      return format("float_from_bits({:#x}U)", std::bit_cast<std::uint32_t>(real));
    }
    case DType::f64: return format("double_from_bits({:#x}ULL)", *value.as<std::uint64_t>());
    default: return format("{}({:#x}ULL)", value_name(value.dtype), static_cast<std::uint64_t>(integer_at(value, 0)));
  }
}

Source::Source(const Task& task) : task_(task) {
  // A kernel without a program counts no further than its buffers reach.
  wide_ = !task.kernel.program.empty() && !is_narrow(product(task.kernel.extents));
  for (const int buffer : task.kernel.buffers) wide_ = wide_ || !is_narrow(task.plan.buffers[buffer].elements);
}

std::string Source::atom_text(const Atom& atom) {
  using Kind = Atom::Kind;
  if (atom.kind == Kind::index) return format("i{}", atom.id);
  if (atom.kind == Kind::symbol) {
    if (std::ranges::count(symbols_, atom.id) == 0) symbols_.push_back(atom.id);
    return format("Index(sizes[{}])", std::ranges::find(symbols_, atom.id) - symbols_.begin());
  }
  const std::string a = text(atom.a);
  const auto divisor = static_cast<std::uint64_t>(atom.b.constant().value_or(0));
  if (atom.kind == Kind::floordiv && std::has_single_bit(divisor))
    return format("({} >> {})", a, std::countr_zero(divisor));
  const char* division = atom.a.is_nonnegative() ? "quotient" : "floor_quotient";
  const char* name = atom.kind == Kind::floordiv ? division
                     : atom.kind == Kind::min    ? "smaller"
                     : atom.kind == Kind::max    ? "larger"
                                                 : "common";
  return format("{}({}, {})", name, a, text(atom.b));
}

std::string Source::text(const Expr& expr) {
  wide_ = wide_ || !is_narrow(expr);
  const auto term_text = [&](const Expr::Term& term) {
    wide_ = wide_ || !is_narrow(Expr(std::vector{term}));
    std::vector<std::string> factors;
    if (term.coefficient != 1 || term.factors.empty()) factors.push_back(format("Index({})", term.coefficient));
    for (const AtomPtr& factor : term.factors) factors.push_back(atom_text(*factor));
    return join(factors, " * ");
  };
  return expr.terms().empty() ? "Index(0)" : "(" + join(expr.terms(), " + ", term_text) + ")";
}

std::string Source::condition(const std::vector<Expr>& guards) {
  return guards.empty() ? "true" : join(guards, " && ", [&](const Expr& guard) { return text(guard) + " >= 0"; });
}

std::string Source::unflatten(const std::string& number, const Shape& extents) {
  std::string lines = format("Index rest = {};\n", number);
  for (std::size_t i = extents.size() - 1; i > 0; --i) {
    lines += format("const Index i{0} = rest - quotient(rest, {1}) * {1};\nrest = quotient(rest, {1});\n", i,
                    text(max(extents[i], 1)));
  }
  return lines + "const Index i0 = rest;\n";
}

void Source::add_constant(std::string_view name, std::int64_t value) {
  members_ += format("static constexpr int {} = {};\n", name, value);
}

void Source::add_size(std::string_view name, const Expr& size) {
  add_method(format("Index {}()", name), format("return {};", text(size)));
}

void Source::add_method(std::string_view signature, std::string_view body) {
  members_ += format("ISOBIT_INLINE {} const {{\n{}\n}}\n", signature, body);
}

void Source::add_member(std::string_view text) { members_ += format("{}\n", text); }

void Source::use_function(ir::Fn fn) {
  using enum ir::Fn;
  if (!ir::is_among(fn, {cast, select, add, sub, mul, div, fma, neg, abs, min, max, sqrt, equal, less, less_equal,
                         bit_and, bit_or, bit_xor}))
    directives_.insert("#include \"math/ops.hpp\"\n");
}

void Source::use_wgmma(std::int64_t columns) { directives_.insert(format("#define ISOBIT_WGMMA_{}\n", columns)); }

Variant Source::finish(std::string_view header, Variant variant, int resident) {
  add_constant("kThreads", variant.threads);
  add_constant("kSharedBytes", variant.shared_bytes);
  variant.name = function_name(header, task_.kernel);
  std::string parameters = "const __grid_constant__ isobit::Problem problem";
  std::string arguments = "problem";
  for (std::size_t i = 0; i < variant.maps.size(); ++i) {
    parameters += format(", const __grid_constant__ isobit::TensorMap map{}", i);
    arguments += format(", map{}", i);
  }
  variant.symbols = symbols_;
  variant.source = format(
      "using Index = {};\n{}#include \"cuda/{}.cuh\"\nnamespace isobit {{\nstruct Problem {{\nvoid* buffers[{}];\ni64 "
      "sizes[{}];\n{}}};\n}}\n"
      "extern \"C\" __global__ void __launch_bounds__({}, {}) {} {}({}) {{ isobit::run({}); }}\n",
      wide_ ? "long long" : "int", join(directives_, ""), header, task_.kernel.buffers.size(), symbols_.size() + 1,
      members_, variant.threads, resident,
      variant.cluster > 1 ? format("__cluster_dims__({}, 1, 1)", variant.cluster) : "", variant.name, parameters,
      arguments);
  return variant;
}

}  // namespace isobit::cuda
