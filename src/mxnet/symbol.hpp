// NAME-symbol.json: the graph of an MXNet checkpoint.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace isobit::mxnet {

/// One output of a node.
struct Entry {
  std::size_t node = 0, output = 0;
};

struct Node {
  std::string op, name;
  std::map<std::string, std::string, std::less<>> attributes;
  /// Each comes from an earlier node.
  std::vector<Entry> inputs;

  /// An input or a weight.
  [[nodiscard]] bool is_variable() const { return op == "null"; }
};

struct Symbol {
  std::vector<Node> nodes;
  std::vector<Entry> heads;
};

/// Throws Error unless the text is a symbol with an output. Its strings are valid UTF-8.
Symbol parse_symbol(std::string_view json);

}  // namespace isobit::mxnet
