#pragma once

#include <string>
#include <vector>

#include "cuda/source.hpp"

namespace isobit::cuda {

/// Writes part of a kernel's scalar program for a vector of `lanes` adjacent values of one index. In the text, that
/// index counts vectors.
class ProgramText {
 public:
  /// `roots` are stores, or else the one reduction whose terms are wanted.
  ProgramText(Source& source, std::vector<int> roots, int vector_index, int lanes)
      : ProgramText(source, source.task().kernel, std::move(roots), vector_index, lanes) {}
  /// The same for another program over the task's buffers.
  ProgramText(Source& source, const schedule::Kernel& kernel, std::vector<int> roots, int vector_index, int lanes);

  /// The members of a struct that holds what can be loaded before anything is computed.
  [[nodiscard]] const std::string& fetched_members() const { return members_; }
  /// Statements that fill such a struct, named `fetched`.
  [[nodiscard]] std::string fetch() const;
  /// Those of them that do not use `index`.
  [[nodiscard]] std::string fetch_without(int index) const;
  /// Statements that do the rest. They read `fetched`, the accumulators `sums[lane]` and the results of earlier
  /// reductions `total<instruction>`, and write a reduction's terms to `terms[lane]`.
  [[nodiscard]] const std::string& finish() const { return finish_; }
  /// All three as one block.
  [[nodiscard]] std::string whole() const;

  /// The registers that `fetched` takes: for loads that use `index`, or for those that do not.
  [[nodiscard]] int fetched_registers(int index, bool uses) const;

 private:
  struct Access {
    /// With the lane as a variable.
    Expr offset;
    std::vector<Expr> guards;
    /// The lanes are adjacent, aligned and guarded alike; or they are all the same element.
    bool packed, uniform;
  };

  struct Fetch {
    /// The indices that it uses.
    std::uint32_t mask;
    int registers;
    std::string text;
  };

  [[nodiscard]] Expr lane_position() const;
  [[nodiscard]] Expr in_lanes(const Expr& expr) const;
  [[nodiscard]] Access access_of(const schedule::Instruction& instruction) const;
  [[nodiscard]] bool has_equal_lanes(const schedule::Instruction& instruction) const;
  /// How many neighbouring lanes read the same element, as those of one group of channels do.
  [[nodiscard]] int sharing_lanes(const Access& access) const;
  std::string arguments(const schedule::Instruction& instruction, const Access& access, const std::string& extra = "");
  [[nodiscard]] std::string each_lane(const std::string& body) const;
  std::string value(int position);
  std::string load(int position);
  std::string map(int position);
  void store(int position);

  Source& source_;
  const schedule::Program& program_;
  int vector_index_, lanes_, lane_index_;
  Expr extent_;
  std::vector<std::uint32_t> index_masks_;
  std::string members_, finish_, declarations_, body_, stores_;
  /// By instruction: whether u<n> exists, a value that rounds to v<n>.
  std::vector<bool> has_unrounded_;
  /// By instruction: whether all lanes of a vector have the same value.
  std::vector<bool> is_uniform_;
  std::vector<Fetch> fetched_;
};

}  // namespace isobit::cuda
