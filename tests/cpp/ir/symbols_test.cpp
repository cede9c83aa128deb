#include "ir/symbols.hpp"

#include <gtest/gtest.h>

#include "ir/builder.hpp"

namespace isobit::ir {
namespace {

/// From x[n] to its concatenation with itself.
Graph doubling() {
  Builder b;
  const Id x = b.input("x", DType::f32, {b.new_symbol("n", {0, 100})});
  b.output("y", b.concat({x, x}, 0));
  return std::move(b).finish();
}

TEST(Symbols, AnInputGivesThem) {
  Graph graph = doubling();
  EXPECT_NO_THROW(check_symbols(graph));
  Expr& size = graph.nodes.front().shape[0];
  size = size * 25;
  EXPECT_THROW(check_symbols(graph), Error);
  size = 4;
  EXPECT_THROW(check_symbols(graph), Error);
}

TEST(Symbols, EachHasOneRange) {
  Graph graph = doubling();
  graph.nodes.back().shape[0] = Expr::symbol(0, {0, 5}) * 2;
  EXPECT_THROW(check_symbols(graph), Error);
}

}  // namespace
}  // namespace isobit::ir
