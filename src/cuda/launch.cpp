#include "cuda/launch.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/text.hpp"

namespace isobit::cuda {
namespace {

constexpr std::int64_t kLargestCount = std::numeric_limits<std::int32_t>::max();

TensorMap encode(const TensorMapSpec& spec, void* buffer, std::span<const std::int64_t> symbols) {
  constexpr int kUnsigned16 = 1;
  constexpr int kPromoteTo256Bytes = 3;
  std::array<std::uint64_t, 5> sizes{};
  std::array<std::uint64_t, 5> strides{};
  std::array<unsigned, 5> box{};
  std::array<unsigned, 5> steps{1, 1, 1, 1, 1};
  std::array<int, 3> lower{};
  std::array<int, 3> upper{};
  const auto rank = static_cast<unsigned>(spec.sizes.size());
  std::uint64_t span = 0;
  for (unsigned axis = 0; axis < rank; ++axis) {
    sizes.at(axis) = spec.sizes[axis].evaluate(symbols);
    if (sizes.at(axis) > kLargestCount)
      fail("an operand has {} rows, more than the GPU's copy engine takes. Use a smaller batch.", sizes.at(axis));
    if (axis > 0) strides.at(axis - 1) = 2 * spec.strides[axis - 1].evaluate(symbols);
    span += axis == 0 ? 2 * sizes[0] : (sizes.at(axis) - 1) * strides.at(axis - 1);
  }
  std::ranges::copy(spec.box, box.begin());
  for (std::size_t axis = 0; axis < spec.steps.size(); ++axis) {
    lower.at(axis) = static_cast<int>(spec.lower[axis].evaluate(symbols));
    upper.at(axis) = static_cast<int>(spec.upper[axis].evaluate(symbols));
    steps.at(axis + 1) = spec.steps[axis];
  }
  // Rows of 16, 32 and 64 elements take the swizzles numbered 1, 2 and 3.
  const int swizzle = std::countr_zero(box[0]) - 3;
  void* start = static_cast<std::uint16_t*>(buffer) + spec.offset.evaluate(symbols);
  TensorMap map{};
  check(spec.steps.empty()
            ? driver().cuTensorMapEncodeTiled(&map, kUnsigned16, rank, start, sizes.data(), strides.data(), box.data(),
                                              steps.data(), 0, swizzle, kPromoteTo256Bytes, 0)
            : driver().cuTensorMapEncodeIm2col(&map, kUnsigned16, rank, start, sizes.data(), strides.data(),
                                               lower.data(), upper.data(), box[0], box[1], steps.data(), 0, swizzle,
                                               kPromoteTo256Bytes, 0),
        "describe a tensor to its copy engine");
  // Drivers up to 13.1 set a bit that makes copies from a tensor under 128 KiB fault.
  if (driver().version <= 13010 && span < (128U << 10U)) map.opaque[1] &= ~(std::uint64_t{1} << 21U);
  return map;
}

/// Blocks that start while the kernel before still runs crowd onto the multiprocessors that come free first. Asking for
/// shared memory that they do not use leaves room on each for no more than its share.
int shared_bytes_for(const Variant& variant, const Target& target, std::int64_t blocks) {
  constexpr std::int64_t kMostToSpread = 6;
  constexpr int kAllocationUnit = 128;
  const std::int64_t share = ceil_div(blocks, std::int64_t{target.multiprocessors});
  if (!variant.spreads || variant.wants_cache || !target.overlaps_launches() || share > kMostToSpread)
    return variant.shared_bytes;
  return std::max(variant.shared_bytes, target.shared_bytes_each(static_cast<int>(share) + 1) + kAllocationUnit);
}

}  // namespace

int most_shared_bytes(const Variant& variant, const Target& target) { return shared_bytes_for(variant, target, 1); }

Launch::Launch(const Variant& variant, Handle function, const Target& target, std::span<void* const> slots,
               std::span<const std::int64_t> symbols)
    : function_(function), threads_(variant.threads), overlaps_(target.overlaps_launches()) {
  std::int64_t blocks = variant.blocks.evaluate(symbols);
  if (variant.resident_blocks != 0)
    blocks = std::min<std::int64_t>(
        blocks, std::int64_t{target.multiprocessors} / variant.cluster * variant.cluster * variant.resident_blocks);
  if (blocks > kLargestCount) fail("a kernel needs {} blocks, more than the GPU takes. Use a smaller batch.", blocks);
  if (blocks <= 0) return;
  blocks_ = static_cast<unsigned>(blocks);
  shared_bytes_ = shared_bytes_for(variant, target, blocks);
  problem_.resize(slots.size());
  for (const int symbol : variant.symbols) problem_.push_back(symbols[symbol]);
  problem_.push_back(0);
  move_to(variant, slots, symbols);
}

void Launch::move_to(const Variant& variant, std::span<void* const> slots, std::span<const std::int64_t> symbols) {
  if (is_empty()) return;
  std::ranges::transform(slots, problem_.begin(), [](void* slot) { return reinterpret_cast<std::int64_t>(slot); });
  for (std::size_t i = 0; i < variant.maps.size(); ++i)
    maps_.at(i) = encode(variant.maps[i], slots[variant.maps[i].slot], symbols);
}

KernelNode Launch::node() {
  arguments_ = {problem_.data(), maps_.data(), &maps_[1]};
  return {.function = function_,
          .grid = {blocks_, 1, 1},
          .block = {threads_, 1, 1},
          .shared_bytes = shared_bytes_,
          .arguments = arguments_.data()};
}

void Launch::enqueue(Handle stream) {
  constexpr int kProgrammaticSerialisation = 6;
  if (is_empty()) return;
  const KernelNode kernel = node();
  LaunchAttribute attribute{.id = kProgrammaticSerialisation, .value = {1}};
  const LaunchConfig config{kernel.grid, kernel.block, shared_bytes_, stream, &attribute, overlaps_ ? 1U : 0U};
  check(driver().cuLaunchKernelEx(&config, function_, kernel.arguments, nullptr), "launch a kernel");
}

LaunchGraph::LaunchGraph(const Device& device, std::span<Launch> launches) {
  constexpr unsigned char kProgrammatic = 1;
  Handle graph = nullptr;
  check(driver().cuGraphCreate(&graph, 0), "create a graph");
  graph_ = device.own(graph, driver().cuGraphDestroy);
  Handle previous = nullptr;
  for (Launch& launch : launches) {
    Handle& added = nodes_.emplace_back(nullptr);
    if (launch.is_empty()) continue;
    const KernelNode kernel = launch.node();
    check(driver().cuGraphAddKernelNode_v2(&added, graph, nullptr, 0, &kernel), "add a kernel to a graph");
    const GraphEdge early{.from_port = kProgrammatic, .to_port = 0, .type = kProgrammatic};
    if (previous != nullptr)
      check(driver().cuGraphAddDependencies_v2(graph, &previous, &added, launch.overlaps() ? &early : nullptr, 1),
            "order a graph");
    previous = added;
  }
  Handle executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), "prepare a graph");
  executable_ = device.own(executable, driver().cuGraphExecDestroy);
}

void LaunchGraph::enqueue(Handle stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

void LaunchGraph::replace(std::size_t position, Launch& launch) const {
  if (launch.is_empty()) return;
  const KernelNode kernel = launch.node();
  check(driver().cuGraphExecKernelNodeSetParams_v2(executable_.get(), nodes_[position], &kernel), "update a graph");
}

}  // namespace isobit::cuda
