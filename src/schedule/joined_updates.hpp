#pragma once

#include "schedule/plan.hpp"

namespace isobit::schedule {

/// A small update of state joins the pointwise kernel before it, if neither needs the other. A decoding step thus
/// rotates its queries and stores its keys and values in one launch. The plan must not be a loop's body.
Plan with_joined_updates(Plan plan);

}  // namespace isobit::schedule
