#include "cuda/instruction_probe.hpp"

#include "base/text.hpp"
#include "cuda/launch.hpp"

namespace isobit::cuda {
namespace {

std::string assembly_for(DType dtype) {
  constexpr int kWords = sizeof(InstructionOperands) / 4, kFirstResult = 6;
  std::string loads, stores;
  for (int word = 0; word < kWords; ++word) {
    loads += format("ld.global.b32 w{}, [at+{}];\n", word, 4 * word);
    if (word >= kFirstResult) stores += format("st.global.b32 [at+{}], w{};\n", 4 * word, word);
  }
  return format(R"(.version 7.0
.target sm_80
.address_size 64
.visible .entry isobit_instruction_probe(.param .u64 operands) {{
.reg .b32 w<{0}>, block, lane;
.reg .b64 at;
ld.param.u64 at, [operands];
cvta.to.global.u64 at, at;
mov.u32 block, %ctaid.x;
mov.u32 lane, %tid.x;
mad.lo.u32 lane, block, 32, lane;
mad.wide.u32 at, lane, {1}, at;
{2}mma.sync.aligned.m16n8k{3}.row.col.f32.{4}.{4}.f32 {{w6, w7, w8, w9}}, {{w0, w1, w2, w3}}, {{w4, w5}}, {{w6, w7, w8, w9}};
ex2.approx.ftz.f32 w10, w10;
{5}ret;
}}
)",
                kWords, sizeof(InstructionOperands), loads, dtype == DType::f32 ? 8 : 16,
                dtype == DType::f32   ? "tf32"
                : dtype == DType::f16 ? "f16"
                                      : "bf16",
                stores);
}

}  // namespace

void run_instructions(const Device& device, DType dtype, std::span<InstructionOperands> threads) {
  const Device::Scope scope(device);
  const Owned kernel = device.load_kernel(assembly_for(dtype), "isobit_instruction_probe", 0, true);
  const Owned memory = device.allocate(threads.size_bytes()), stream = device.create_stream();
  const Variant variant{.threads = 32, .blocks = std::ssize(threads) / 32};
  Target serial = device.target();
  serial.features = 0;
  check(driver().cuMemcpyAsync(memory.get(), threads.data(), threads.size_bytes(), stream.get()), "copy operands");
  Launch(variant, kernel.get(), serial, std::array{memory.get()}, {}).enqueue(stream.get());
  check(driver().cuMemcpyAsync(threads.data(), memory.get(), threads.size_bytes(), stream.get()), "copy results");
  check(driver().cuStreamSynchronize(stream.get()), "probe the tensor cores");
}

}  // namespace isobit::cuda
