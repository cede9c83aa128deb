// Fingerprints. tests/python/canonical has the passes.
#include "canonical/canonical.hpp"

#include <gtest/gtest.h>

#include "ir/builder.hpp"

namespace isobit::canonical {
namespace {

using ir::Id;

/// The hash of a graph with two vectors as inputs, which returns the length of the first.
Hash hash_of_first_length(const char* first, const char* second) {
  ir::Builder b;
  const Id x = b.input(first, DType::f32, {b.new_symbol("m")});
  b.input(second, DType::f32, {b.new_symbol("n")});
  b.output("y", b.sizes(b.shape(x), {}));
  return structural_hash(std::move(b).finish(), 1);
}

TEST(StructuralHash, KnowsWhichInputASizeComesFrom) {
  EXPECT_EQ(hash_of_first_length("a", "b"), hash_of_first_length("a", "c"));
  EXPECT_NE(hash_of_first_length("a", "b"), hash_of_first_length("b", "a"));
}

}  // namespace
}  // namespace isobit::canonical
