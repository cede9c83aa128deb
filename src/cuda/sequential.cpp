// Scan, sort and scatter, which have one variant each.
#include "base/text.hpp"
#include "cuda/source.hpp"

namespace isobit::cuda {
namespace {

using ir::Fn;

constexpr int kThreads = 256;

Source source_for(const Task& task, DType dtype) {
  Source source(task);
  source.add_member(format("using Element = {};", element_name(dtype)));
  source.add_size("rows", task.kernel.extents[0]);
  source.add_size("length", task.kernel.extents[1]);
  return source;
}

void add_combine(Source& source, Fn fn) {
  source.add_member(
      format("static ISOBIT_INLINE Element::Value combine(Element::Value a, Element::Value b) {{ return {}; }}",
             fn == Fn::cast ? "b" : format("math::{}(a, b)", name_of(fn))));
}

Variant generate(const Task& task, const schedule::Sort& sort) {
  Source source = source_for(task, sort.dtype);
  source.add_constant("kDescending", sort.descending ? 1 : 0);
  return source.finish("sort", {.threads = kThreads, .blocks = ceildiv(product(task.kernel.extents), kThreads)});
}

Variant generate(const Task& task, const schedule::Scan& scan) {
  Source source = source_for(task, scan.dtype);
  add_combine(source, scan.fn);
  const bool associative = !is_float(scan.dtype) || scan.fn == Fn::min || scan.fn == Fn::max;
  const int pieces = associative && task.kernel.extents[1].bounds().high > kThreads ? kThreads : 1;
  source.add_constant("kPieces", pieces);
  return source.finish("scan", {.threads = kThreads, .blocks = ceildiv(task.kernel.extents[0] * pieces, kThreads)});
}

Variant generate(const Task& task, const schedule::Scatter& scatter) {
  const schedule::Kernel& kernel = task.kernel;
  Source source = source_for(task, scatter.dtype);
  add_combine(source, scatter.fn);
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
  const auto plain = [=] {
    if (task.kernel.is<schedule::Sort>()) return generate(task, task.kernel.as<schedule::Sort>());
    if (task.kernel.is<schedule::Scan>()) return generate(task, task.kernel.as<schedule::Scan>());
    return generate(task, task.kernel.as<schedule::Scatter>());
  };
  return {{"plain", 1, plain}};
}

}  // namespace isobit::cuda
