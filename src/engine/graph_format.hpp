// A graph as a protobuf message. The elements of its constants lie outside the message, in the order of their nodes.
#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.hpp"
#include "base/thread_pool.hpp"
#include "ir/graph.hpp"

namespace isobit::engine {

/// Collects the elements of constants, as views of the graphs'.
class WeightWriter {
 public:
  void add(const ir::Node& constant);
  /// From now on, a constant with the hash of an earlier one has no elements of its own. The reader must do the same.
  void share_repeats() { shares_ = true; }
  [[nodiscard]] const std::vector<std::string_view>& pieces() const { return pieces_; }

 private:
  std::vector<std::string_view> pieces_;
  std::set<Hash> hashes_;
  bool shares_ = false;
};

std::string encode_graph(const ir::Graph& graph, WeightWriter& weights);

/// The zeros that bring a file of `size` bytes to where a constant may start.
std::string_view padding_after(std::size_t size);

/// Takes constants from the end of a file.
class WeightReader {
 public:
  WeightReader(std::string_view file, std::size_t start) : file_(file), position_(start) {}

  /// Memory for the next constant. finish() fills it.
  Tensor next(DType dtype, const Ints& shape, const Hash& hash);
  void share_repeats() { shares_ = true; }
  /// Copies the constants and checks them, and that nothing follows. `pool` may be null, and `copied` empty.
  void finish(ThreadPool* pool, const CopiedBytes& copied) const;

 private:
  struct Constant {
    Tensor tensor;
    std::string_view bytes;
    Hash hash;
  };

  std::string_view file_;
  std::size_t position_;
  std::vector<Constant> constants_;
  std::map<Hash, Tensor> by_hash_;
  bool shares_ = false;
};

/// Checks every node. Throws Error or protozero::exception on a message that is malformed.
ir::Graph decode_graph(std::string_view message, WeightReader& weights, int depth = 0);

}  // namespace isobit::engine
