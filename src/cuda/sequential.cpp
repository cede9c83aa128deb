// Scan, sort and scatter, which have one variant each.
#include "base/text.hpp"
#include "cuda/source.hpp"

namespace isobit::cuda {
namespace {

using ir::Fn;
using Kind = schedule::Kernel::Kind;

constexpr int kThreads = 256;

Variant generate(const Task& task) {
  const schedule::Kernel& kernel = task.kernel;
  const Fn fn = kernel.node.fn;
  const Expr& rows = kernel.extents[0];
  const Expr& length = kernel.extents[1];
  Source source(task);
  source.add_member(format("using Element = {};", element_name(kernel.element)));
  source.add_member(
      format("static ISOBIT_INLINE Element::Value combine(Element::Value a, Element::Value b) {{ return {}; }}",
             fn == Fn::cast ? "b" : format("math::{}(a, b)", name_of(fn))));
  source.add_size("rows", rows);
  source.add_size("length", length);

  if (kernel.kind == Kind::sort) {
    source.add_constant("kDescending", kernel.node.ints[0] != 0 ? 1 : 0);
    return source.finish("sort", {.threads = kThreads, .blocks = ceildiv(rows * length, kThreads)});
  }
  if (kernel.kind == Kind::scan) {
    const bool associative = !is_float(kernel.element) || fn == Fn::min || fn == Fn::max;
    const int pieces = associative && length.bounds().high > kThreads ? kThreads : 1;
    source.add_constant("kPieces", pieces);
    return source.finish("scan", {.threads = kThreads, .blocks = ceildiv(rows * pieces, kThreads)});
  }
  const Expr elements = product(std::span(kernel.extents).subspan(1));
  std::string target = "Index(0)";
  for (std::size_t axis = 2; axis < kernel.extents.size(); ++axis)
    target = format("descend({}, buffers[{}], update, {})", target, axis, source.text(kernel.extents[axis]));
  source.add_method("Index target(Index update)", format("return {};", target));
  source.add_size("elements", elements);
  source.add_constant("kResult", std::ssize(kernel.buffers) - 1);
  return source.finish("scatter", {.threads = kThreads, .blocks = ceildiv(elements, kThreads), .resident_blocks = 4});
}

}  // namespace

std::vector<Candidate> sequential_candidates(const Task& task) {
  return {{"plain", 1, [=] { return generate(task); }}};
}

}  // namespace isobit::cuda
