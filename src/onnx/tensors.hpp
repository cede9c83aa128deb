// Decodes a model's tensors, from its own bytes or from the files beside it.
#pragma once

#include <filesystem>
#include <map>
#include <memory>

#include "base/file.hpp"
#include "onnx/proto.hpp"
#include "ops/value.hpp"

namespace isobit::onnx {

/// The type with this number in TensorProto.DataType. Throws if it is out of scope.
DType to_dtype(std::int64_t type);

/// ONNX's numbers for the types that only stored tensors may have. Integers of 4 bits are read as those of 8.
constexpr std::int64_t kFloat8Type = 17, kUnsigned4Type = 21, kSigned4Type = 22;
constexpr bool has_four_bits(std::int64_t type) { return type == kUnsigned4Type || type == kSigned4Type; }

class TensorLoader {
 public:
  /// External data must lie in `folder`. If that is empty, there may be none.
  /// `copied` is ReadOptions::copied.
  TensorLoader(std::filesystem::path folder, CopiedBytes copied)
      : folder_(std::move(folder)), copied_(std::move(copied)) {}

  [[nodiscard]] bool used_files() const { return !files_.empty(); }

  /// Copies the elements, once it has found that they are all there. All graphs share one copy.
  ops::Value load(ir::Builder& builder, const proto::Tensor& tensor);

 private:
  Tensor decode(const proto::Tensor& tensor);
  std::string_view external_bytes(const proto::Tensor& tensor, std::size_t size);

  std::filesystem::path folder_;
  CopiedBytes copied_;
  std::map<std::string_view, std::unique_ptr<MappedFile>> files_;
  std::map<const proto::Tensor*, ir::Node> loaded_;
};

}  // namespace isobit::onnx
