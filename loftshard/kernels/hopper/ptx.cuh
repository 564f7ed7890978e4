// Hopper's instructions, one function each. The rest of the kernel is plain C++, so the tests can replace this
// file and run it on a CPU. An address of 32 bits is in shared memory.
#pragma once

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, cluster) \
  extern "C" __global__ __cluster_dims__(cluster, 1, 1) __launch_bounds__(threads, 1)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// ---- The grid

DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) u8 shared[];
  return __cvta_generic_to_shared(shared);
}
// True in one lane of the warp. The compiler then knows that TMA's operands are the same throughout.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }
DEVICE void sync_first(int threads) { asm volatile("bar.sync 1, %0;" ::"r"(threads) : "memory"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
template <int COUNT> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// ---- Barriers in shared memory

DEVICE void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
DEVICE void wait(u32 barrier, u32 phase) {
  asm volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra.uni AGAIN;}"
               ::"r"(barrier), "r"(phase) : "memory");
}
// `wait` takes long even when the phase is over. This can be asked early, and its answer used later.
DEVICE bool is_over(u32 barrier, u32 phase) {
  u32 over;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
               : "=r"(over) : "r"(barrier), "r"(phase) : "memory");
  return over;
}
DEVICE void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE u32 in_block(u32 address, u32 block) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
  return address;
}
DEVICE void arrive_in(u32 block, u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_block(barrier, block)) : "memory");
}
DEVICE void expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void arrive_and_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
// Writes a word in another block of the cluster, which `expect`s its 4 bytes.
DEVICE void send_to(u32 block, u32 address, u32 value, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];"
               ::"r"(in_block(address, block)), "r"(value), "r"(in_block(barrier, block)) : "memory");
}

// ---- Asynchronous copies

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
DEVICE void load_box(u32 to, const TensorMap& map, int x, int y, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier) : "memory");
}
DEVICE void multicast_box(u32 to, const TensorMap& map, int x, int y, u32 barrier, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3}], [%4], %5;"
               ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(barrier), "h"(blocks) : "memory");
}
DEVICE void store_box(u32 from, const TensorMap& map, int x, int y) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
               ::"l"(&map), "r"(x), "r"(y), "r"(from) : "memory");
}
DEVICE void wait_until_boxes_are_read() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void show_stores_to_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Shared memory

DEVICE u32 load_word(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}
DEVICE void load_2_words(u32* to, u32 address) {
  asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "r"(address) : "memory");
}
DEVICE void load_4_words(u32* to, u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
}
// Each lane names a row of 16 bytes. Word i of lane 4g + t gets the word t of the row 8i + g.
DEVICE void load_rows(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
// Here it gets the halfword g of the rows 8i + 2t and 8i + 2t + 1.
DEVICE void load_transposed(u32* to, u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(row) : "memory");
}
DEVICE void store_half(u32 address, u16 half) {
  asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "h"(half) : "memory");
}
DEVICE void store_word(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}
DEVICE void store_4_times(u32 address, u32 word) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %1, %1, %1};" ::"r"(address), "r"(word) : "memory");
}

// ---- Global memory

DEVICE void raise_flag(u32* flag) { asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(flag) : "memory"); }
DEVICE u32 read_flag(const u32* flag) {
  u32 raised;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
  return raised;
}

// ---- Arithmetic. A pair is two bf16 in a word.

DEVICE u32 make_pair(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// It stays where it is written, since it may overwrite what a wgmma reads until the wait before it.
DEVICE u32 multiply_pairs(u32 a, u32 b) {
  u32 product;
  asm volatile("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b) : "memory");
  return product;
}
// start + the dot product of the four bytes of each.
DEVICE u32 dot_4_bytes(u32 bytes, u32 factors, u32 start) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(bytes), "r"(factors));
  return start;
}
// The same for two factors of 16 bits, and the lower or the upper two bytes.
DEVICE u32 dot_2_bytes(u32 bytes, bool upper, u32 factors, u32 start) {
  if (upper) asm("dp2a.hi.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(factors), "r"(bytes));
  else asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(start) : "r"(factors), "r"(bytes));
  return start;
}

// ---- Tensor cores

// Keeps the compiler from moving a register's computation, or its use, past this point.
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Names a tile with rows of 128 swizzled bytes. Adding 2 moves it on by 16 columns.
DEVICE u64 describe_tile(u32 address) { return (address & 0x3ffff) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62; }

// sums[64, TOKENS] += weights[64, 16] tile[TOKENS, 16]ᵀ. Each size names all its registers, so Python writes them.
// IN_INT8 the depth is 32, and the sums hold the bits of integers.
template <int TOKENS, bool IN_INT8> DEVICE void mma(float* sums, const u32* weights, u64 tile);
#include "mma.cuh"
