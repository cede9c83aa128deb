// The whole maths library: scalar operations that give the same bits on every CPU and GPU.
//
// Operations are overloaded for the compute types float, double, i64 and u64. The caller holds narrower types in these
// and rounds or wraps the result. A NaN equals any NaN; the sign of zero counts. docs/maths.md has the error bounds.
//
// Build with -ffp-contract=off, or --fmad=false for NVRTC. Loops vectorise with -fno-trapping-math -fno-math-errno.
#pragma once

#include "math/bits.hpp"
#include "math/coarse.hpp"
#include "math/erf.hpp"
#include "math/exp.hpp"
#include "math/half.hpp"
#include "math/ieee.hpp"
#include "math/integer.hpp"
#include "math/log.hpp"
#include "math/logistic.hpp"
#include "math/pow.hpp"
#include "math/remainder.hpp"
#include "math/saturate.hpp"
#include "math/trig.hpp"
