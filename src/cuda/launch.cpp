#include "cuda/launch.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/text.hpp"

namespace isobit::cuda {
namespace {

constexpr std::int64_t kLargestCount = std::numeric_limits<std::int32_t>::max();

TensorMap encode(const TensorMapSpec& spec, void* buffer, std::span<const std::int64_t> symbols) {
  constexpr int kUnsigned8 = 0, kUnsigned16 = 1, kTf32 = 11;
  constexpr int kPromoteTo256Bytes = 3;
  const std::size_t size = size_of(spec.dtype);
  const int type = size == 1 ? kUnsigned8 : size == 2 ? kUnsigned16 : kTf32;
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
    if (axis > 0) strides.at(axis - 1) = size * spec.strides[axis - 1].evaluate(symbols);
    span += axis == 0 ? size * sizes[0] : (sizes.at(axis) - 1) * strides.at(axis - 1);
  }
  std::ranges::copy(spec.box, box.begin());
  for (std::size_t axis = 0; axis < spec.steps.size(); ++axis) {
    lower.at(axis) = static_cast<int>(spec.lower[axis].evaluate(symbols));
    upper.at(axis) = static_cast<int>(spec.upper[axis].evaluate(symbols));
    steps.at(axis + 1) = spec.steps[axis];
  }
  // Rows of 32, 64 and 128 bytes take the swizzles numbered 1, 2 and 3.
  const int swizzle = std::countr_zero(box[0] * size) - 4;
  void* start = static_cast<char*>(buffer) + size * spec.offset.evaluate(symbols);
  TensorMap map{};
  check(spec.steps.empty()
            ? driver().cuTensorMapEncodeTiled(&map, type, rank, start, sizes.data(), strides.data(), box.data(),
                                              steps.data(), 0, swizzle, kPromoteTo256Bytes, 0)
            : driver().cuTensorMapEncodeIm2col(&map, type, rank, start, sizes.data(), strides.data(), lower.data(),
                                               upper.data(), box[0], box[1], steps.data(), 0, swizzle,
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
    : problem_(slots.size() + variant.symbols.size() + 1), variant_(&variant), target_(target), function_(function) {
  assign(slots, symbols);
}

void Launch::assign(std::span<void* const> slots, std::span<const std::int64_t> symbols) {
  const Variant& variant = *variant_;
  const auto set = [this](auto& field, const auto& value) {
    has_changed_ = has_changed_ || field != value;
    field = value;
  };
  std::int64_t blocks = variant.blocks.evaluate(symbols);
  if (variant.resident_blocks != 0)
    blocks = std::min<std::int64_t>(
        blocks, std::int64_t{target_.multiprocessors} / variant.cluster * variant.cluster * variant.resident_blocks);
  if (blocks > kLargestCount) fail("a kernel needs {} blocks, more than the GPU takes. Use a smaller batch.", blocks);
  set(blocks_, static_cast<unsigned>(std::max<std::int64_t>(blocks, 0)));
  if (is_empty()) return;
  set(shared_bytes_,
      static_cast<unsigned>(spreads_ ? shared_bytes_for(variant, target_, blocks) : variant.shared_bytes));
  auto field = problem_.begin();
  for (void* slot : slots) set(*field++, reinterpret_cast<std::int64_t>(slot));
  for (const int symbol : variant.symbols) set(*field++, symbols[symbol]);
  for (std::size_t i = 0; i < variant.maps.size(); ++i)
    set(maps_.at(i).opaque, encode(variant.maps[i], slots[variant.maps[i].slot], symbols).opaque);
}

KernelNode Launch::node() {
  arguments_ = {problem_.data(), maps_.data(), &maps_[1], &maps_[2]};
  return {.function = function_,
          .grid = {blocks_, 1, 1},
          .block = {static_cast<unsigned>(variant_->threads), 1, 1},
          .shared_bytes = shared_bytes_,
          .arguments = arguments_.data()};
}

void Launch::enqueue(Handle stream) {
  constexpr int kProgrammaticSerialisation = 6;
  if (is_empty()) return;
  const KernelNode kernel = node();
  LaunchAttribute attribute{.id = kProgrammaticSerialisation, .value = {1}};
  const LaunchConfig config{kernel.grid, kernel.block, shared_bytes_,
                            stream,      &attribute,   target_.overlaps_launches() ? 1U : 0U};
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
    const bool starts_early =
        previous != nullptr && launch.target_.overlaps_launches() && driver().cuGraphAddDependencies_v2 != nullptr;
    const std::size_t waits = previous != nullptr && !starts_early ? 1 : 0;
    check(driver().cuGraphAddKernelNode_v2(&added, graph, waits == 0 ? nullptr : &previous, waits, &kernel),
          "add a kernel to a graph");
    const GraphEdge early{.from_port = kProgrammatic, .to_port = 0, .type = kProgrammatic};
    if (starts_early) check(driver().cuGraphAddDependencies_v2(graph, &previous, &added, &early, 1), "order a graph");
    previous = added;
  }
  Handle executable = nullptr;
  check(driver().cuGraphInstantiateWithFlags(&executable, graph, 0), "prepare a graph");
  executable_ = device.own(executable, driver().cuGraphExecDestroy);
  for (Launch& launch : launches) launch.has_changed_ = false;
}

void LaunchGraph::enqueue(Handle stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

bool LaunchGraph::update(std::span<Launch> launches) const {
  if (!std::ranges::equal(launches, nodes_, {}, &Launch::is_empty, [](Handle node) { return node == nullptr; }))
    return false;
  for (std::size_t i = 0; i < launches.size(); ++i) {
    if (!launches[i].has_changed_ || launches[i].is_empty()) continue;
    const KernelNode kernel = launches[i].node();
    check(driver().cuGraphExecKernelNodeSetParams_v2(executable_.get(), nodes_[i], &kernel), "update a graph");
    launches[i].has_changed_ = false;
  }
  return true;
}

std::int64_t LaunchGraph::node_count() const { return std::ssize(nodes_) - std::ranges::count(nodes_, nullptr); }

}  // namespace isobit::cuda
