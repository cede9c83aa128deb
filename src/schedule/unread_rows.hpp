// Products skip the rows that a later slice drops, such as all tokens but the last in a decoder's last layer.
#pragma once

#include "ir/graph.hpp"

namespace isobit::schedule {

/// Moves a narrow slice upstream, as far as nothing else reads the tensors on its way. That changes no bit, since a
/// row's sums do not depend on the other rows.
ir::Graph without_unread_rows(ir::Graph graph);

}  // namespace isobit::schedule
