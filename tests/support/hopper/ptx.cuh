// Stands in for loftshard/kernels/hopper/ptx.cuh, so that the kernel runs on a CPU, with a fiber for each thread.
// It follows the PTX manual. Loads by TMA land at once, and wgmma and stores read as late as they may, so that a
// stage which is freed too early shows. It says nothing of speed, or of the order of memory between real threads.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <random>
#include <vector>

#define DEVICE inline
#define KERNEL(threads, cluster) constexpr int THREADS = threads;
#define __grid_constant__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using std::max;
using std::min;

struct float4 { float x, y, z, w; };
struct alignas(64) TensorMap { u64 address, item, sizes[2], pitch, box[2], unused[9]; };
struct Barrier { short arrivals, missing; int bytes : 31; u32 phase : 1; };
struct Meeting { int present = 0, round = 0; u32 words[2][32][4]; };
struct Block {
  std::vector<u8> shared = std::vector<u8>(SHARED_BYTES, 0xff);
  Meeting warps[32], all, first, cluster;
};
struct Thread {
  jmp_buf place;
  ucontext_t start;
  bool started = false, done = false;
  std::vector<std::function<void()>> open;
  std::deque<std::vector<std::function<void()>>> committed;
};

static struct { u32 x; } threadIdx, blockIdx, gridDim, blockDim;
static std::vector<Block> blocks;
static Thread* self;
static jmp_buf scheduler;
static u64 events;  // A round of all the threads that adds none is a deadlock.

inline void yield() { if (!_setjmp(self->place)) _longjmp(scheduler, 1); }
inline void meet(Meeting& meeting, int count) {
  const int round = meeting.round;
  if (++meeting.present == count) meeting.present = 0, meeting.round++;
  while (meeting.round == round) yield();
}
inline Meeting& own_warp() { return blocks[blockIdx.x].warps[threadIdx.x / 32]; }
inline auto exchange(const u32* words, int count) {
  auto* all = own_warp().words[own_warp().round % 2];
  memcpy(all[threadIdx.x % 32], words, 4 * count);
  meet(own_warp(), 32);
  return all;
}
inline u8* at(u32 address, u32 block = blockIdx.x % CLUSTER) {
  return &blocks[blockIdx.x / CLUSTER * CLUSTER + block].shared.at(address);
}
inline u32 swizzle(u32 address, u32 pitch) { return address ^ (address / 128 % (pitch / 16) * 16); }
inline float widen(u32 half) { float value; half <<= 16; memcpy(&value, &half, 4); return value; }
inline u32 narrow(float value) { u32 bits; memcpy(&bits, &value, 4); return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; }

inline void __syncwarp() { meet(own_warp(), 32); }
inline void __syncthreads() { meet(blocks[blockIdx.x].all, blockDim.x); }
inline u32 __shfl_sync(u32, u32 value, int lane) { return exchange(&value, 1)[lane][0]; }
inline u32 __shfl_up_sync(u32, u32 value, int by) { return __shfl_sync(0, value, max(int(threadIdx.x % 32) - by, 0)); }
inline u32 __ballot_sync(u32, u32 value) {
  u32 mask = 0, (*all)[4] = exchange(&value, 1);
  for (int lane = 0; lane < 32; lane++) mask |= u32(all[lane][0] != 0) << lane;
  return mask;
}
inline bool __all_sync(u32, u32 value) { return __ballot_sync(0, value) == ~0u; }
inline float __fdividef(float a, float b) { return a * (1 / b); }
inline int __float_as_int(float value) { return reinterpret_cast<int&>(value); }
inline float __int_as_float(int bits) { return reinterpret_cast<float&>(bits); }
inline float __saturatef(float value) { return value > 0 ? min(value, 1.f) : 0; }
inline int __popc(u32 value) { return __builtin_popcount(value); }
inline int __ffs(u32 value) { return __builtin_ffs(value); }
inline u32 __funnelshift_r(u32 low, u32 high, u32 by) { return (u64(high) << 32 | low) >> by % 32; }
inline u32 __byte_perm(u32 low, u32 high, u32 choice) {
  u32 word = 0;
  for (int i = 0; i < 4; i++) word |= u32((u64(high) << 32 | low) >> 8 * (choice >> 4 * i & 7) & 255) << 8 * i;
  return word;
}
inline void __threadfence() {}
inline u32 atomicAdd(u32* counter, u32 step) { return (*counter += step) - step; }
inline u32 atomicInc(u32* counter, u32 last) { const u32 old = *counter; *counter = old >= last ? 0 : old + 1; return old; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline void __stcg(float4* to, float4 value) { *to = value; }
inline float4 __ldcg(const float4* from) { return *from; }

inline u32 shared_base() { return 0; }
inline bool elected() { return threadIdx.x % 32 == 0; }
inline void sync_cluster() { meet(blocks[blockIdx.x / CLUSTER * CLUSTER].cluster, CLUSTER * blockDim.x); }
inline void sync_first(int threads) { meet(blocks[blockIdx.x].first, threads); }
inline void wait_for_previous_kernel() {}
template <int> void take_registers() {}
template <int> void give_registers() {}

inline void update(u8* barrier, int arrivals, int bytes) {
  Barrier& state = *reinterpret_cast<Barrier*>(barrier);
  state.missing -= arrivals, state.bytes += bytes, events++;
  if (!state.missing && !state.bytes) state.missing = state.arrivals, state.phase ^= 1;
}
inline void init_barrier(u32 barrier, short arrivals) { *reinterpret_cast<Barrier*>(at(barrier)) = {arrivals, arrivals, 0, 0}; }
inline void publish_barriers() {}
inline bool is_over(u32 barrier, u32 phase) { return reinterpret_cast<Barrier*>(at(barrier))->phase != phase; }
inline void wait(u32 barrier, u32 phase) { while (!is_over(barrier, phase)) yield(); }
inline void arrive(u32 barrier) { update(at(barrier), 1, 0); }
inline void arrive_in(u32 block, u32 barrier) { update(at(barrier, block), 1, 0); }
inline void expect(u32 barrier, u32 bytes) { update(at(barrier), 0, bytes); }
inline void arrive_and_expect(u32 barrier, u32 bytes) { update(at(barrier), 1, bytes); }
inline void send_to(u32 block, u32 address, u32 value, u32 barrier) {
  memcpy(at(address, block), &value, 4), update(at(barrier, block), 0, -4);
}

inline void copy_box(u32 address, u32 block, const TensorMap& map, u64 x, u64 y, bool store) {
  const u32 pitch = map.box[0] * map.item;
  if (x * map.item % 16 || address % (8 * pitch)) abort();
  for (u32 row = 0; row < map.box[1]; row++)
    for (u32 byte = 0; byte < pitch; byte++) {
      u8* const near = at(swizzle(address + row * pitch + byte, pitch), block);
      u8* const far = reinterpret_cast<u8*>(map.address + (y + row) * map.pitch + x * map.item + byte);
      const bool inside = x + byte / map.item < map.sizes[0] && y + row < map.sizes[1];
      if (!store) *near = inside ? *far : 0;
      else if (inside) *far = *near;
    }
}
inline void multicast_box(u32 to, const TensorMap& map, int x, int y, u32 barrier, u16 mask) {
  for (int block = 0; block < CLUSTER; block++)
    if (mask >> block & 1)
      copy_box(to, block, map, x, y, false), update(at(barrier, block), 0, -int(map.box[0] * map.box[1] * map.item));
}
inline void prefetch_map(const TensorMap&) {}
inline void load_box(u32 to, const TensorMap& map, int x, int y, u32 barrier) {
  multicast_box(to, map, x, y, barrier, 1 << blockIdx.x % CLUSTER);
}
inline void commit_mmas() { self->committed.push_back(std::move(self->open)), self->open.clear(); }
inline void finish_all_but(size_t pending) {
  for (; self->committed.size() > pending; self->committed.pop_front())
    for (auto& work : self->committed.front()) work();
}
inline void store_box(u32 from, const TensorMap& map, int x, int y) {
  self->open.push_back([=] { copy_box(from, blockIdx.x % CLUSTER, map, x, y, true); });
}
inline void wait_until_boxes_are_read() { commit_mmas(), yield(), finish_all_but(0); }
inline void show_stores_to_tma() {}

inline u32 load_word(u32 address) { return *reinterpret_cast<u32*>(at(address)); }
inline void load_2_words(u32* to, u32 address) { address % 8 ? abort() : void(memcpy(to, at(address), 8)); }
inline void load_4_words(u32* to, u32 address) { address % 16 ? abort() : void(memcpy(to, at(address), 16)); }
inline void load_rows(u32* to, u32 row) {
  const auto* rows = exchange(&row, 1);
  for (u32 i = 0; i < 4; i++) to[i] = load_word(rows[8 * i + threadIdx.x / 4 % 8][0] + threadIdx.x % 4 * 4);
}
inline void load_transposed(u32* to, u32 row) {
  const auto* rows = exchange(&row, 1);
  for (u32 i = 0, g = threadIdx.x / 4 % 8, t = threadIdx.x % 4; i < 8; i++)
    memcpy(reinterpret_cast<u16*>(to) + i, at(rows[i / 2 * 8 + 2 * t + i % 2][0] + 2 * g), 2);
}
inline void store_half(u32 address, u16 half) { memcpy(at(address), &half, 2); }
inline void store_word(u32 address, u32 word) { memcpy(at(address), &word, 4); }
inline void store_4_times(u32 address, u32 word) { std::fill_n(reinterpret_cast<u32*>(at(address)), 4, word); }
inline void raise_flag(u32* flag) { *flag = 1, events++; }
inline u32 read_flag(const u32* flag) { return *flag; }

inline u32 make_pair(float low, float high) { return narrow(low) | narrow(high) << 16; }
inline u32 multiply_pairs(u32 a, u32 b) { return make_pair(widen(a) * widen(b), widen(a >> 16) * widen(b >> 16)); }
inline u32 dot_4_bytes(u32 bytes, u32 factors, u32 start) {
  for (int i = 0; i < 32; i += 8) start += (bytes >> i & 255) * (factors >> i & 255);
  return start;
}
inline u32 dot_2_bytes(u32 bytes, bool upper, u32 factors, u32 start) {
  bytes >>= 16 * upper;
  return start + (bytes & 255) * (factors & 65535) + (bytes >> 8 & 255) * (factors >> 16);
}

template <class T> void pin(T&) {}
inline void begin_mmas() {}
template <int PENDING> void wait_for_mmas() { finish_all_but(PENDING), __syncwarp(); }
inline u64 describe_tile(u32 address) { return address >> 4; }
template <int TOKENS, bool IN_INT8> void mma(float* sums, const u32* weights, u64 tile) {
  self->open.push_back([=] {
    const u32 g = threadIdx.x / 4 % 8, t = threadIdx.x % 4, (*all)[4] = exchange(weights, 4);
    for (int j = 0; j < TOKENS / 2; j++)
      for (int half = 0; half < 2; half++) {
        const u32* right = reinterpret_cast<u32*>(at(swizzle(tile * 16 + (j / 4 * 8 + 2 * t + j % 2) * 128 + 16 * half, 128)));
        for (int i = 0; i < 4; i++) {
          const u32 a = all[4 * g + i][j / 2 % 2 + 2 * half], b = right[i];
          if (!IN_INT8) sums[j] += widen(a) * widen(b) + widen(a >> 16) * widen(b >> 16);
          else for (int k = 0; k < 32; k += 8) reinterpret_cast<int&>(sums[j]) += int8_t(a >> k) * int8_t(b >> k);
        }
      }
  });
}

// Runs `body` in every thread, with the warps in a random order. False if they deadlock.
inline bool run_grid(u32 count, u32 threads, const std::function<void()>& body) {
  constexpr size_t STACK = 1 << 15;
  static const std::function<void()>* entry;
  static std::mt19937 random;
  std::vector<Thread> fibers(count * threads);
  static std::vector<char> stacks;
  stacks.resize(max(stacks.size(), fibers.size() * STACK));
  blocks = std::vector<Block>(count), gridDim.x = count, blockDim.x = threads, entry = &body;
  static size_t left, idle, index;
  for (left = fibers.size(), idle = 0; left && idle < 1000; idle++) {
    const u64 before = events;
    for (index = 0; index < fibers.size(); index++) {
      if (index % 32 == 0 && random() % 2) { index += 31; continue; }
      self = &fibers[index], blockIdx.x = index / threads, threadIdx.x = index % threads;
      if (self->done || _setjmp(scheduler)) continue;
      if (self->started) _longjmp(self->place, 1);
      getcontext(&self->start), self->started = true;
      self->start.uc_stack = {&stacks[index * STACK], 0, STACK};
      makecontext(&self->start, [] { (*entry)(), self->done = true, left--, events++, _longjmp(scheduler, 1); }, 0);
      setcontext(&self->start);
    }
    if (events != before) idle = 0;
  }
  return !left;
}
