#include "cuda/captures.hpp"

#include <map>
#include <mutex>

namespace isobit::cuda {

struct Captures::State {
  /// A graph's claim on some memory. The driver owns it, perhaps for longer than the engine lives.
  struct Claim {
    std::shared_ptr<State> state;
  };
  using Claims = std::multimap<const Claim*, Memory>;

  static void end(void* address) {
    const std::unique_ptr<const Claim> claim(static_cast<Claim*>(address));
    State& state = *claim->state;
    const std::scoped_lock lock(state.lock);
    state.unused.insert(state.held.extract(claim.get()));
  }

  std::mutex lock;
  Claims held, unused;
};

Captures::Captures() : state_(std::make_shared<State>()) {}

Captures::~Captures() {
  State::Claims held;  // freed once the lock is released
  State::Claims unused;
  const std::scoped_lock lock(state_->lock);
  held.swap(state_->held);
  unused.swap(state_->unused);
}

void Captures::hold(Memory memory, Handle stream) {
  constexpr unsigned kEndsAtAnyTime = 1;
  constexpr unsigned kMoveReference = 1;
  constexpr std::string_view kAction = "tie memory to the captured graph";
  int status = 0;
  Handle graph = nullptr;
  check(driver().cuStreamGetCaptureInfo_v2(stream, &status, nullptr, &graph, nullptr, nullptr), kAction);

  auto claim = std::make_unique<State::Claim>(State::Claim{state_});
  Handle object = nullptr;
  check(driver().cuUserObjectCreate(&object, claim.get(), State::end, 1, kEndsAtAnyTime), kAction);
  {
    const std::scoped_lock lock(state_->lock);
    state_->held.emplace(claim.release(), std::move(memory));
  }
  const Status retained = driver().cuGraphRetainUserObject(graph, object, 1, kMoveReference);
  if (retained != 0) driver().cuUserObjectRelease(object, 1);
  check(retained, kAction);
}

void Captures::release_unused() {
  State::Claims unused;  // freed once the lock is released
  const std::scoped_lock lock(state_->lock);
  unused.swap(state_->unused);
}

}  // namespace isobit::cuda
