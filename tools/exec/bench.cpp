#include "bench.hpp"

#include <algorithm>

#include "engine/state.hpp"

namespace isobit::exec {
namespace {

using Clock = std::chrono::steady_clock;

double milliseconds_since(Clock::time_point start, Clock::time_point now = Clock::now()) {
  return std::chrono::duration<double, std::milli>(now - start).count();
}

}  // namespace

Bench::Bench(const Engine& engine, std::span<const Tensor> inputs, int device, std::uint64_t seed)
    : context_(engine.create_context()), backend_(*engine.state().backend) {
  if (backend_.memory() == Memory::cuda) {
    device_ = std::make_shared<const cuda::Device>(device);
    stream_ = device_->create_stream();
  }
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const Mirror& input = inputs_.emplace_back(mirror(inputs[i]));
    std::copy_n(inputs[i].as<char>(), inputs[i].bytes(), input.host.as<char>());
    context_.bind(engine.inputs()[i].name, input.device);
  }
  context_.set_seeds({&seed, 1});
  upload();
  // The same inputs give the same shapes, also where those depend on data.
  context_.enqueue(stream_.get(), backend_.memory());
  for (const TensorInfo& output : engine.outputs()) outputs_.push_back(mirror(context_.output(output.name)));
  for (std::size_t i = 0; i < outputs_.size(); ++i) context_.bind_output(engine.outputs()[i].name, outputs_[i].device);
}

Bench::Mirror Bench::mirror(const Tensor& tensor) const {
  const Tensor on_device = backend_.allocate(tensor.dtype, tensor.shape, stream_.get());
  if (!device_) return {on_device, on_device};
  const cuda::Device::Scope scope(*device_);
  void* pinned = nullptr;
  cuda::check(cuda::driver().cuMemAllocHost_v2(&pinned, tensor.bytes() + 1), "pin host memory");
  return {{pinned, tensor.dtype, tensor.shape, Memory::host, device_->own(pinned, cuda::driver().cuMemFreeHost)},
          on_device};
}

void Bench::upload() const {
  for (const auto& [host, device] : inputs_) {
    if (host.data != device.data) backend_.copy(device.data, host.data, host.bytes(), stream_.get());
  }
}

void Bench::download() const {
  for (const auto& [host, device] : outputs_) {
    if (host.data != device.data) backend_.copy(host.data, device.data, host.bytes(), stream_.get());
  }
}

std::vector<Tensor> Bench::outputs() {
  context_.enqueue(stream_.get(), backend_.memory());
  download();
  context_.synchronize();
  std::vector<Tensor> tensors;
  tensors.reserve(outputs_.size());
  for (const Mirror& output : outputs_) tensors.push_back(output.host);
  return tensors;
}

void Bench::set(Mark& mark) const {
  mark.time = Clock::now();
  if (!device_) return;
  const cuda::Device::Scope scope(*device_);
  if (!mark.event) {
    cuda::Handle event = nullptr;
    cuda::check(cuda::driver().cuEventCreate(&event, 0), "create an event");
    mark.event = device_->own(event, cuda::driver().cuEventDestroy_v2);
  }
  cuda::check(cuda::driver().cuEventRecord(mark.event.get(), stream_.get()), "record an event");
}

double Bench::between(const Mark& from, const Mark& to) const {
  if (!device_) return milliseconds_since(from.time, to.time);
  const cuda::Device::Scope scope(*device_);
  float milliseconds = 0;
  cuda::check(cuda::driver().cuEventSynchronize(to.event.get()), "finish its work");
  cuda::check(cuda::driver().cuEventElapsedTime(&milliseconds, from.event.get(), to.event.get()), "time its work");
  return milliseconds;
}

void Bench::start(Pending& pending, const Mark& origin, bool includes_transfers) {
  if (includes_transfers) {
    set(pending.marks[0]);
    upload();
  }
  set(pending.marks[1]);
  pending.run.enqueue_start = milliseconds_since(origin.time);
  context_.enqueue(stream_.get(), backend_.memory());
  pending.run.enqueue = milliseconds_since(origin.time) - pending.run.enqueue_start;
  set(pending.marks[2]);
  if (includes_transfers) {
    download();
    set(pending.marks[3]);
  }
}

Run Bench::finish(const Pending& pending, const Mark& origin, bool includes_transfers) const {
  const std::array<Mark, 4>& marks = pending.marks;
  Run run = pending.run;
  run.start = between(origin, marks[includes_transfers ? 0 : 1]);
  run.compute = between(marks[1], marks[2]);
  if (includes_transfers) {
    run.upload = between(marks[0], marks[1]);
    run.download = between(marks[2], marks[3]);
  }
  return run;
}

Trace Bench::repeat(int least_runs, double least_ms, bool includes_transfers) {
  includes_transfers = includes_transfers && device_;
  Mark origin;
  set(origin);
  std::array<Pending, 2> pending;
  std::vector<Run> runs;
  int started = 0;
  for (; started < least_runs || milliseconds_since(origin.time) < least_ms; ++started) {
    start(pending.at(started % 2), origin, includes_transfers);
    if (started > 0) runs.push_back(finish(pending.at((started - 1) % 2), origin, includes_transfers));
  }
  runs.push_back(finish(pending.at((started - 1) % 2), origin, includes_transfers));
  return {std::move(runs), milliseconds_since(origin.time)};
}

}  // namespace isobit::exec
