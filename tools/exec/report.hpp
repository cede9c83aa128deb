// Results as text, with the labels and keys that scripts look for in trtexec's.
#pragma once

#include <span>
#include <string>

#include "bench.hpp"

namespace isobit::exec {

/// The throughput, and percentiles of each time. There must be a run, and the earliest comes first.
std::string performance_summary(const Engine& engine, std::span<const Run> runs);
std::string times_as_json(std::span<const Run> runs);
/// One line for each kernel, with the nodes that it computes.
std::string kernel_profile(const Engine& engine, std::span<const double> times);
std::string profile_as_json(const Engine& engine, std::span<const double> times);
std::string layer_list(const Engine& engine);
std::string layers_as_json(const Engine& engine);
std::string profile_list(std::span<const Profile> profiles);
/// Each value with the digits that restore its bits. JSON has no number for "NaN", "Infinity" and "-Infinity", so
/// they are strings.
std::string outputs_as_json(const Engine& engine, std::span<const Tensor> outputs);

}  // namespace isobit::exec
