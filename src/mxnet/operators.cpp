#include "mxnet/operators.hpp"

#include "base/errors.hpp"

namespace isobit::mxnet {

Value Call::input(std::size_t position) const {
  if (position >= entries_.size()) reject("input {} is missing", position);
  return lookup_(entries_[position]);
}

Values Call::inputs() const {
  Values values{input()};
  while (values.size() < entries_.size()) values.push_back(input(values.size()));
  return values;
}

Values Operator::translate(const Call& call) const {
  Values results = std::visit([&](auto translator) { return Values{translator(call)}; }, function);
  call.expect_all_read();
  return results;
}

const OperatorTable& operators() {
  static const OperatorTable kTable = [] {
    OperatorTable table = elementwise_operators();
    table.merge(layer_operators());
    table.merge(layout_operators());
    return table;
  }();
  return kTable;
}

}  // namespace isobit::mxnet
